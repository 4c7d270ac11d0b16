"""The checkpoints have the published shapes, and the floors are those worked out by hand."""

import json

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.gpu_report import plan, sizes
from benchmarks.gpu_report.measuring import floors
from benchmarks.gpu_report.models import checkpoints, shapes
from tandem_compute.loading.weights import Weights
from tandem_core.model.checkpoint import Checkpoint
from tandem_decoder.model.families import architecture_of
from tests.support.models.published import published
from tests.support.models.shapes import without_values

H100 = floors.Rates(bytes_per_s=3.0e12, operations_per_s=798e12)


def shapes_of(model):
    return {name: list(t.shape) for name, t in checkpoints.layout(shapes.real(model, 28)).items()}


def weights_of(model, folder):
    config = checkpoints.files_of(shapes.real(model, 28))["config.json"]
    (folder / "config.json").write_text(json.dumps(config))
    return without_values(folder, shapes_of(model))


def test_the_7b_model_has_the_published_tensors():
    index = published("Qwen2.5-VL-7B-Instruct/model.safetensors.index.json").read_text()
    tensors = checkpoints.layout(shapes.real(plan.DENSE, 28))
    assert tensors.keys() == json.loads(index)["weight_map"].keys()
    assert sum(t.nbytes for t in tensors.values()) == json.loads(index)["metadata"]["total_size"]


def test_glm_has_the_published_tensors_of_its_first_layers():
    every = json.loads(published("derived/GLM-4.5V/tensor_shapes.json").read_text())
    later = tuple(f"model.language_model.layers.{number}." for number in range(3, 47))
    assert shapes_of(plan.EXPERTS) == {n: s for n, s in every.items() if not n.startswith(later)}


@pytest.mark.parametrize(
    ("model", "name"),
    [(plan.DENSE, "Qwen2.5-VL-7B-Instruct"), (plan.SMALL_AWQ, "Qwen2-VL-2B-Instruct-AWQ")],
)
def test_a_decoder_has_the_published_architecture(model, name, tmp_path):
    theirs, ours = without_values(published(name), shapes_of(model)), weights_of(model, tmp_path)
    assert (architecture_of(ours), ours.group_size) == (architecture_of(theirs), theirs.group_size)


@pytest.mark.parametrize("model", plan.CHECKPOINT_GIGABYTES)
def test_the_plan_knows_each_checkpoints_size(model):
    size = sum(t.nbytes for t in checkpoints.layout(shapes.real(model, 28)).values())
    assert 0 <= plan.CHECKPOINT_GIGABYTES[model] - size / 1e9 < 1


def test_the_floors_of_the_7b_model_on_an_h100(tmp_path):
    costs = floors.Costs.of(weights_of(plan.DENSE, tmp_path))
    work = [*(costs.decode(n, 2300) for n in (1, 64, 256)), costs.prefill(2300), costs.tower(2300)]
    floors_ms = [1e3 * each.floor_s(H100) for each in work]
    assert floors_ms == pytest.approx([4.8, 7.5, 16, 39, 17], rel=0.02)
    packed = floors.Costs.of(weights_of(plan.DENSE_AWQ, tmp_path))
    assert 1e3 * packed.decode(1, 2300).floor_s(H100) == pytest.approx(1.5, rel=0.03)


@pytest.mark.parametrize(
    ("gigabytes", "layers", "batches"),
    [(84.5, 28, (1, 64, 256)), (42, 28, (1, 64)), (15.6, 6, (1,))],
)
def test_a_smaller_gpu_gets_the_layers_and_batches_that_fit(gigabytes, layers, batches):
    chosen = sizes.for_gpu(gigabytes, "bfloat16")
    assert (chosen.layers, chosen.timed_batches) == (layers, batches)


def test_random_matrices_differ_and_keep_the_size_of_their_input(tmp_path):
    for model in (plan.DENSE, plan.DENSE_AWQ):
        checkpoints.write(shapes.small(model), tmp_path / model)
        weights = Weights(Checkpoint(tmp_path / model), "float32")
        gate, up = (weights.matrix(f"model.layers.0.mlp.{n}_proj", 32, 32) for n in ("gate", "up"))
        gate, up = (each if model == plan.DENSE else each.dequantized() for each in (gate, up))
        assert not torch.equal(gate, up)
        assert float(gate.std()) == pytest.approx(32**-0.5, rel=0.15)
    [file] = (tmp_path / plan.DENSE).glob("*.safetensors")
    assert {tensor.dtype for tensor in load_file(file).values()} == {torch.bfloat16}
