"""Chooses which files in a folder hold the weights of a model or an adapter."""

import json
from pathlib import Path
from typing import Any

from tandem_core.errors import StartupError

ADAPTER_CONFIG = "adapter_config.json"
# Both are in the order in which transformers looks for them.
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
MODEL_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
# Some trainers save here what they trained in full, such as the tower. PEFT does not read these.
BESIDE_ADAPTER = ("non_lora_state_dict.bin", "vit.safetensors")


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise StartupError(f"Cannot read the model's {path.name}: {error}") from error


def candidates(folder: Path) -> list[list[str]]:
    """Each set of files that could hold the model's weights. The first that exists is used."""
    found = []
    for single in MODEL_WEIGHTS:
        index = folder / f"{single}.index.json"
        shards = (
            sorted(set(read_json(index).get("weight_map", {}).values())) if index.exists() else []
        )
        if single not in shards:
            found.append([single])
        if shards:
            found.append(shards)
    return found


def model_files(folder: Path) -> list[Path]:
    """Empty if there are no weights. Some of the shards may be missing."""
    # A converted model may still have the index of the original, whose shards do not exist.
    sets = ([folder / name for name in names] for names in candidates(folder))
    return next((files for files in sets if any(file.exists() for file in files)), [])


def has_model(folder: Path) -> bool:
    """An index counts, because a gateway downloads it without the shards."""
    indexes = (folder / f"{single}.index.json" for single in MODEL_WEIGHTS)
    return bool(model_files(folder)) or any(index.exists() for index in indexes)


def adapter_files(folder: Path) -> list[Path]:
    """Empty if there is no file of PEFT's own. That file is the last, so its tensors win."""
    own, beside = (
        [folder / name for name in names if (folder / name).exists()]
        for names in (ADAPTER_WEIGHTS, BESIDE_ADAPTER)
    )
    return [*beside, own[0]] if own else []
