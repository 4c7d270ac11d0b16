"""What the tiers import, in the order that their commands do."""

import gc
import importlib
import os

gc.disable()  # Imports make many objects and little garbage.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
for module in (
    "tandem.cli",
    "tandem_gateway.server",
    "tandem_decoder.server",
    "tandem_encoder.server",
    "tandem_encoder.families.smolvlm.tower",
    "tandem_encoder.families.qwen.tower",
    "tandem_encoder.families.internvl.tower",
    "tandem_encoder.families.glm.tower",
    "tandem_encoder.media.reader",
    "tandem_encoder.media.worker_main",
    # A gateway loads these as it starts.
    "pydantic.v1",
    "uvicorn.protocols.http.auto",
    "tandem_core.telemetry.trace_export",
):
    importlib.import_module(module)

# Or each tier's first collection would look through all of this, and copy every page of it.
gc.freeze()
gc.enable()
