"""The limits that the encoder derives from its machine."""

import logging

import pytest

from tandem_compute import capacity
from tandem_core.contract import GB
from tandem_core.runtime import cgroups
from tandem_encoder.defaults import Limits
from tandem_encoder.settings import Settings


def chosen(monkeypatch, cores, memory_gb, is_gpu, **flags):
    monkeypatch.setattr(cgroups, "usable_cores", lambda: cores)
    monkeypatch.setattr(capacity, "machine_bytes", lambda: memory_gb * GB)
    return Limits.choose(Settings(model="", **flags), is_gpu=is_gpu)


@pytest.mark.parametrize(
    ("cores", "memory_gb", "is_gpu", "limits"),
    [
        (1, 2, False, Limits(2, 1024, 0.25)),
        (16, 64, False, Limits(2, 1024, 0.25)),
        (96, 384, False, Limits(6, 1024, 0.25)),
        (2, 4, True, Limits(2, 4096, 0.25)),
        (16, 128, True, Limits(12, 4096, 4)),
        (64, 16, True, Limits(8, 4096, 0.5)),
        (208, 2000, True, Limits(32, 4096, 4)),
    ],
)
def test_limits_follow_the_cores_and_the_memory(monkeypatch, cores, memory_gb, is_gpu, limits):
    assert chosen(monkeypatch, cores, memory_gb, is_gpu) == limits


def test_flags_win_and_the_log_has_the_result(monkeypatch, caplog):
    flags = {"media_workers": 1, "max_queued_tiles": 7, "embedding_cache_gb": 0.01}
    with caplog.at_level(logging.INFO):
        assert chosen(monkeypatch, 16, 128, True, **flags) == Limits(**flags)
    assert "--media-workers 1, --max-queued-tiles 7, --embedding-cache-gb 0.01" in caplog.text
