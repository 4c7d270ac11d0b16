"""The towers on real GPUs, against float32 on the CPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tandem_compute.loading.weights import Weights
from tandem_compute.reference import ReferenceOps
from tandem_core.model.checkpoint import Checkpoint
from tandem_encoder.families.common.modules import FusedOps
from tandem_encoder.families.registry import family_of
from tandem_encoder.tower.runner import GPURunner
from tests.encoder.towers import TOWERS, all_rows, chain_of, error, load, mixed_units, noise
from tests.support.models import tiny as tiny_checkpoints

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# float32 differs only by the order of sums. 16 bits may differ by a few roundings, as on the CPU.
TOLERANCES = {"float32": 1e-4, "float16": 4 * 2**-10, "bfloat16": 4 * 2**-7}


@pytest.fixture(scope="module", params=["smolvlm", *TOWERS])
def checkpoint(request, tiny, tmp_path_factory):
    if request.param == "smolvlm":
        return Checkpoint(tiny)
    return Checkpoint(tiny_checkpoints.write(request.param, tmp_path_factory.mktemp("model")))


def on_gpus(checkpoint, dtype, count=1, ops=FusedOps):
    if torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs")
    if dtype == "bfloat16" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no bfloat16")
    weights, devices = Weights(checkpoint, dtype), [torch.device("cuda", n) for n in range(count)]
    tower = family_of(checkpoint).load_tower(weights, ops(), devices)
    return GPURunner(tower, weights.dtype, devices, deterministic=False)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("ops", [FusedOps, ReferenceOps])
def test_a_batch_on_gpus_gives_the_cpus_rows(checkpoint, ops, dtype, count):
    units = [noise(checkpoint, seed) for seed in range(3)]
    found = on_gpus(checkpoint, dtype, count, ops)(units)
    assert all(rows.is_pinned() and rows.dtype == getattr(torch, dtype) for rows in found)
    assert error(torch.cat(found), all_rows(load(checkpoint, "torch"), units)) < TOLERANCES[dtype]


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("ops", [FusedOps, ReferenceOps])
def test_a_chain_on_gpus_gives_the_cpus_rows(checkpoint, ops, dtype, count):
    units, cells, chain = chain_of(checkpoint)
    found = torch.cat(on_gpus(checkpoint, dtype, count, ops).run_chain(cells, chain))
    assert error(found, all_rows(load(checkpoint, "torch"), units)) < TOLERANCES[dtype]


def test_one_unit_gives_the_same_bits_whatever_runs_beside_it(checkpoint):
    runner, units = on_gpus(checkpoint, "float16"), mixed_units(checkpoint)
    alone = [all_rows(runner, [unit]) for unit in units]
    with ThreadPoolExecutor(runner.concurrent_calls) as threads:
        overlapped = threads.map(lambda unit: all_rows(runner, [unit]), units * 8)
        assert all(map(torch.equal, overlapped, alone * 8))


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
def test_a_large_picture_never_has_all_its_scores_in_memory(name, tmp_path):
    checkpoint = Checkpoint(tiny_checkpoints.write(name, tmp_path, vision={"hidden_size": 144}))
    runner, patches = on_gpus(checkpoint, "float16"), 4 * 100 * 100
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert runner([noise(checkpoint, cells=(100, 100))])[0].isfinite().all()
    assert torch.cuda.max_memory_allocated() - before < patches**2  # Half of one head's scores.
