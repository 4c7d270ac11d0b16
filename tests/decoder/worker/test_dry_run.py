import subprocess
import sys

import pytest

from tests.support.models import tiny

PROGRAM = """
import sys
from pathlib import Path
from tandem_compute.loading.weights import Weights
from tandem_compute.ranks import Ranks
from tandem_core.model.checkpoint import Checkpoint
from tandem_decoder.model.families import architecture_of
from tandem_decoder.worker.loading import memory_needs_of

for folder in map(Path, sys.argv[1:]):
    weights = Weights(Checkpoint(folder), "bfloat16")
    assert memory_needs_of(architecture_of(weights), weights, Ranks(), None, "auto").weight_bytes
    assert "torch._dynamo" not in sys.modules, folder.name
"""


@pytest.mark.slow
def test_checking_a_checkpoint_does_not_import_torchs_compiler(tmp_path):
    """Most ops on meta tensors import it, which delays every start by over a second."""
    folders = [tiny.write(family, tmp_path / family) for family in tiny.FAMILIES]
    subprocess.run([sys.executable, "-c", PROGRAM, *folders], check=True)
