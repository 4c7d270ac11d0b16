"""Runs tests/gpu on the CPU, in processes of its own: Triton reads TRITON_INTERPRET on import."""

import os
import re
import subprocess
import sys

import pytest

from tests import ROOT

pytestmark = pytest.mark.slow

GPU_TESTS = "pytest", "-q", "-p", "no:cacheprovider", "--confcutdir", "tests/gpu"
# The decoder's tests must run without the media libraries.
WITHOUT_MEDIA = (
    "import runpy, sys; sys.modules.update(av=None, PIL=None, pillow_heif=None); "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__')"
)


def run(module, *arguments, interpreted=True):
    settings = {"TRITON_INTERPRET": str(int(interpreted)), "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(
        [sys.executable, "-c", WITHOUT_MEDIA, module, *arguments],
        cwd=ROOT,
        env=os.environ | settings | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.mark.parametrize(
    "selection",
    [
        ["tests/gpu/test_kernels.py", "tests/gpu/test_graphs.py", "-m", "not slow"],
        ["tests/gpu/test_kernels.py", "-m", "slow"],
        ["tests/gpu/test_decoder.py", "tests/gpu/test_sampler.py"],
        ["tests/gpu/test_gated_delta.py"],
    ],
    ids=["kernels and graphs", "more kernels", "decoders and the sampler", "gated delta"],
)
def test_the_gpus_tests_pass_under_the_interpreter(selection, tmp_path):
    result = run(*GPU_TESTS, f"--basetemp={tmp_path}", *selection)
    assert result.returncode == 0, result.stdout
    assert " skipped" not in result.stdout


def test_without_a_gpu_its_tests_fail_and_say_why():
    result = run(*GPU_TESTS, "tests/gpu", "--require-gpu", interpreted=False)
    assert result.returncode
    assert re.search(r"needs? a GPU, and torch \S+ sees none", result.stdout)


def test_a_decoder_on_a_cpu_does_not_import_triton():
    program = (
        "import sys, tandem_decoder.server; from tandem_compute.devices import Hardware; "
        "Hardware.choose('cpu', 'auto').ops('auto', 1, deterministic=False); "
        "sys.exit('triton' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
