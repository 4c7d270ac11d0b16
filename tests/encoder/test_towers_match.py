import pytest

from tests.encoder.towers import TOWERS, error, load, noise, reference
from tests.support.tiny import twin

FLOAT32 = 1e-5


@pytest.mark.parametrize("name", [*TOWERS, "glm4v_moe"])
def test_a_tower_gives_transformers_rows_on_the_kernels_and_on_torch(written, name):
    checkpoint, model = written(name), twin(name)
    for kernels in ("auto", "torch"):
        tower = load(checkpoint, kernels)
        for frames, cells in ((2, (5, 7)), (1, (4, 2)), (1, (1, 1))):
            pixels = noise(checkpoint, frames, frames, cells)
            assert error(tower([pixels])[0], reference(model, checkpoint, pixels)) < FLOAT32
