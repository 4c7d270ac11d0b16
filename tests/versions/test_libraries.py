"""A short use of each library whose own tests are too long for `make test-versions`."""

import json
import os
import platform
import subprocess
from pathlib import Path

import pytest

from tandem_compute.cpu_flags import cpu_has
from tandem_compute.native.library import usable_builds
from tests.e2e.telemetry.callers import Caller
from tests.support.messages import clip, user
from tests.support.metrics import value_of
from tests.support.servers.collector import Collector
from tests.support.tiers.cluster import TANDEM, eventually
from tests.support.tiers.forking import WithEnvironment

IS_X86_LINUX = (platform.system(), platform.machine()) == ("Linux", "x86_64")


@pytest.mark.skipif(not IS_X86_LINUX, reason="it reads the flags of an x86 CPU from Linux")
def test_the_kernels_are_chosen_by_the_flags_that_linux_reports():
    reported = Path("/proc/cpuinfo").read_text().split()
    names = {"fma3": "fma", "avx512_f": "avx512f", "avx512_bw": "avx512bw"}
    for flag in ("avx2", "avx512_vnni", "amx_bf16", *names):
        assert cpu_has(flag) == (names.get(flag, flag) in reported), flag
    assert ("avx2" in usable_builds()) == ("avx2" in reported)


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_spans_and_metrics_are_exported(tiers, server, protocol):
    caller = Caller()
    with Collector(protocol) as collector:
        traced = tiers.gateway(server, prepare=WithEnvironment(collector.environment))
        assert caller.post(traced, user("Hi"), max_tokens=1).is_success
        span = collector.trace(caller.trace_id, "gateway:chat")["gateway:chat"]
        eventually(lambda: value_of(traced.tiers[0], "tandem_gateway_requests_total") == 1)
        traced.tiers[0].stop()
    assert span.parent == caller.span_id


@pytest.mark.real_model
def test_a_models_settings_are_downloaded_from_the_hub(tmp_path):
    (tmp_path / "clip.mp4").write_bytes(clip())
    command = [*TANDEM, "inspect", tmp_path / "clip.mp4", "--num-frames=3", "--json"]
    empty_cache = {"HF_HUB_CACHE": str(tmp_path / "hub")}
    report = json.loads(subprocess.check_output(command, env=os.environ | empty_cache))

    assert list((tmp_path / "hub").glob("*/snapshots/*/config.json"))
    assert report["duration_s"] == 2 and report["tokens"] > 0
