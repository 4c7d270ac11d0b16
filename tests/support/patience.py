"""Time limits that only a hang reaches. A busy machine can stall a process for several seconds."""

import importlib
import time

# Only a hang reaches this limit. A command that loads torch can take minutes on a crowded machine.
PATIENCE_S = 300
# The same for a whole test, and for one answer.
LONGEST_TEST_S = 1200
# For a limit that a test must wait out. A replica counts as dead after two thirds of it, and that
# is still longer than a stall.
OUTLASTS_A_STALL_S = 10

# The defaults of tiers in tests. A flag overrides them.
PATIENT_VARIABLES = {
    f"TANDEM_{name}": str(PATIENCE_S)
    for name in ("REPLICA_TIMEOUT", "REPLICA_WAIT", "DRAIN_TIMEOUT")
}

# Limits of a few seconds that have no flag. Past one, a tier goes on without what it waited for.
_MARGINS = {
    "tandem_core.rpc.notices": ["_ACKNOWLEDGE_TIMEOUT_S"],
    "tandem_core.rpc.pool": ["_SLOW_PROBE_S"],
    "tandem_core.rpc.server": ["_STOP_GRACE_S", "_UNWIND_S"],
    "tandem_core.rpc.uploads": ["_CANCELLATION_S"],
    "tandem_core.runtime.health": ["_EVICTION_GRACE_S"],
    "tandem_encoder.storage.source_cache": ["_SLOW_UPLOAD_S"],
    "tandem_gateway.dispatch.generate_call": ["_MATCH_TIMEOUT_S"],
    "tandem_gateway.telemetry.request_log": ["_LAST_LINES_S"],
    "tandem_gateway.telemetry.tier_metrics": ["_SCRAPE_TIMEOUT_S"],
}


def eventually(condition):
    """The limit only ends a test that would hang: no test depends on how soon things happen."""
    give_up_at, pause_s = time.monotonic() + PATIENCE_S, 0.005
    while not (result := condition()):
        assert time.monotonic() < give_up_at, "the condition never held"
        time.sleep(pause_s)
        # Many conditions cost a call to a tier, so a long wait asks less often.
        pause_s = min(1.2 * pause_s, 0.05)
    return result


def widen_margins():
    """Runs in a forked tier."""
    for module_name, names in _MARGINS.items():
        module = importlib.import_module(module_name)
        for name in names:
            assert 0 < getattr(module, name) < OUTLASTS_A_STALL_S
            setattr(module, name, OUTLASTS_A_STALL_S)
