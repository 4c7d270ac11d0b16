import random
from pathlib import Path

import numpy as np
import pytest
from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil

from tandem_core.api.media_options import from_names
from tandem_core.errors import InvalidRequest
from tandem_core.model.checkpoint import Checkpoint
from tandem_encoder.families.registry import family_of
from tandem_encoder.media.preprocessing import preprocess
from tests.support.media.drawing import WHITE, Upload, encoded
from tests.support.messages import scene

TILE_PIXELS = 64 * 64


@pytest.fixture
def lay_out(tiny, tmp_path):
    family = family_of(Checkpoint(Path(tiny)))

    def first_layout(picture, **options):
        upload = Upload(tmp_path / "upload", encoded(picture, "PNG"))
        probe = upload.probe()
        candidates = family.resolution_candidates(probe, from_names(options))
        return upload.file, probe, candidates[0].build_layout()

    return first_layout


def test_tiles_have_the_very_pixels_that_transformers_makes(lay_out, tiny):
    processor, rng = SmolVLMImageProcessorPil.from_pretrained(tiny), random.Random(0)
    awkward = [(1, 1), (22, 3), (5, 2000), (256, 64), (256, 65), (129, 256), (896, 504), (99, 100)]
    for size in (*awkward, *((rng.randint(4, 600), rng.randint(4, 600)) for _ in range(40))):
        picture = scene(size[0], size)
        file, probe, layout = lay_out(picture)
        ours = np.concatenate(preprocess(file, probe, WHITE, [u.pixel_spec for u in layout.units]))
        theirs = processor([[picture]], do_rescale=False, do_normalize=False)["pixel_values"][0]
        assert np.array_equal(ours.transpose(0, 3, 1, 2), theirs), size


@pytest.mark.parametrize("edge", [40, 100, 128, 384])
@pytest.mark.parametrize("size", [(300, 60), (200, 150)])
def test_longest_edge_gives_the_pixels_of_the_processors_size(lay_out, tiny, edge, size):
    processor = SmolVLMImageProcessorPil.from_pretrained(tiny, size={"longest_edge": edge})
    file, probe, layout = lay_out(picture := scene(1, size), longest_edge=edge)
    ours = np.concatenate(preprocess(file, probe, WHITE, [u.pixel_spec for u in layout.units]))
    theirs = processor([[picture]], do_rescale=False, do_normalize=False)["pixel_values"][0]
    assert np.array_equal(ours.transpose(0, 3, 1, 2), theirs)


@pytest.mark.parametrize("options", [{"shortest_edge": 64}, {"longest_edge": 385}])
def test_a_size_that_is_meant_for_another_family_is_refused(lay_out, options):
    with pytest.raises(InvalidRequest, match="only longest_edge, which is a length of at most 384"):
        lay_out(scene(), **options)


@pytest.mark.parametrize(
    ("options", "tiles_and_overview"),
    [
        ({}, 13),
        ({"detail": "high"}, 13),
        ({"detail": "low"}, 1),
        ({"max_dynamic_patch": 1}, 1),
        ({"max_dynamic_patch": 11}, 10),
        ({"max_dynamic_patch": 99}, 13),
        ({"min_dynamic_patch": 13}, 21),
        ({"max_pixels": 5 * TILE_PIXELS}, 5),
        ({"min_pixels": 21 * TILE_PIXELS}, 31),
    ],
)
def test_options_bound_the_tiles(lay_out, options, tiles_and_overview):
    *_, layout = lay_out(scene(), **options)
    assert len(layout.units) == tiles_and_overview


@pytest.mark.parametrize(
    "options", [{"max_pixels": 100}, {"min_dynamic_patch": 5, "max_dynamic_patch": 8}]
)
def test_bounds_that_no_size_meets_are_refused_with_the_sizes_there_are(lay_out, options):
    with pytest.raises(InvalidRequest, match=f"{next(iter(options))}.* 1 or 4 or 9 or 12 or 20"):
        lay_out(scene(), **options)
