from dataclasses import astuple

import pytest

from tandem_core.contract import GB
from tandem_decoder.settings import Settings
from tandem_decoder.worker.limits import Limits


def limits(host_gb, gpu_gb, **flags):
    return astuple(Limits.of(Settings(model="any", **flags), host_gb * GB, gpu_gb * GB))


@pytest.mark.parametrize(
    ("host_gb", "gpu_gb", "expected"),
    [
        (2, 0, (64, 256, 131_072, GB // 2)),
        (8, 0, (64, 256, 131_072, GB)),
        (16, 15, (64, 256, 131_072, GB)),
        (64, 24, (96, 384, 196_608, 4 * GB)),
        (128, 85, (256, 1024, 524_288, 8 * GB)),
    ],
    ids=["small container", "CPU", "T4", "L4", "H100"],
)
def test_the_limits_follow_from_the_machine(host_gb, gpu_gb, expected):
    assert limits(host_gb, gpu_gb) == expected


def test_a_flag_wins_and_a_small_batch_does_not_shorten_the_queue():
    assert limits(128, 85, max_num_seqs=2) == (2, 256, 131_072, 8 * GB)
    flags = {"max_queued_requests": 3, "max_queued_tokens": 5, "embedding_budget_gb": 0.5}
    assert limits(128, 85, **flags) == (256, 3, 5, GB // 2)
