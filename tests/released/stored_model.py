"""The model that wrote the job in stored_job/. The job's files must never change."""

import hashlib
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

STORED_JOB = Path(__file__).parent / "stored_job"


def write_model(tiny, folder):
    """The tiny model, with the same bytes whichever libraries are installed.

    Its own configs and random weights change with them, and so does its fingerprint.
    """
    shutil.copytree(STORED_JOB / "model", folder, dirs_exist_ok=True)
    weights = {}
    for name, tensor in load_file(tiny / "model.safetensors").items():
        noise = bytearray(hashlib.shake_128(name.encode()).digest(tensor.numel()))
        weights[name] = torch.frombuffer(noise, dtype=torch.int8).reshape(tensor.shape) / 256
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder
