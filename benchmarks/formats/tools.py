"""The part of the proof that runs in the tools' own environment. It imports nothing of Tandem.

`write` quantises a model by rounding to the nearest value, which needs no data. `score` loads each
result into transformers, which unpacks it with the format's own library.
"""

import argparse
import os
import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForImageTextToText

# GPTQModel needs two workers, and would take one on a machine with two cores.
os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")


def write_compressed(name: str, source: Path, out: Path, group: int) -> None:
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    scheme = preset_name_to_scheme(name.removesuffix("+tower"), ["Linear"])
    if scheme.weights.group_size:
        scheme.weights.group_size = group
    if scheme.weights.block_structure:
        scheme.weights.block_structure, scheme.input_activations.group_size = [group, group], group
    ignored = ["lm_head"] if "tower" in name else ["lm_head", "re:.*(vision_model|connector).*"]
    model = AutoModelForImageTextToText.from_pretrained(source, dtype=torch.bfloat16)
    recipe = QuantizationModifier(config_groups={"group_0": scheme}, ignore=ignored)
    oneshot(model=model, recipe=recipe, tokenizer=str(source))
    model.save_pretrained(out, save_compressed=True)


def gptq_model(folder: Path, *settings: Any, **options: Any) -> Any:
    from gptqmodel import GPTQModel
    from gptqmodel.models.definitions.smolvlm import SmolVLMQModel

    # Only calibration needs the processor, which would need torchvision.
    SmolVLMQModel.require_load_processor, SmolVLMQModel.require_pkgs = False, []
    return GPTQModel.load(str(folder), *settings, device="cpu", **options)


def write_gptq(name: str, source: Path, out: Path, group: int) -> None:
    from gptqmodel.quantization.config import FORMAT, RTNConfig

    settings = RTNConfig(
        bits=4, group_size=group, sym=False, format=FORMAT(name), offload_to_disk=False
    )
    model = gptq_model(source, settings, dtype=torch.float16)
    model.quantize(None)
    model.save(str(out))


def write(name: str, source: Path, out: Path, group: int) -> None:
    (write_gptq if name.startswith("gptq") else write_compressed)(name, source, out, group)
    for file in source.iterdir():
        if file.is_file() and file.name != "config.json" and "safetensors" not in file.name:
            shutil.copyfile(file, out / file.name)


def load(folder: Path) -> Any:
    if not folder.name.startswith("gptq"):
        return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()
    # GPTQModel's layers compute in 16 bits. So they only unpack, with their scales in float32.
    model = gptq_model(folder, backend="gptq_torch", dtype=torch.float16).model.float()
    for name, layer in list(model.named_modules()):
        if hasattr(layer, "qweight"):
            plain = torch.nn.Linear(layer.in_features, layer.out_features, bias=False)
            plain.weight.data = layer.dequantize_weight().T
            model.set_submodule(name, plain)
    return model.eval()


@torch.no_grad()
def score(folder: Path, original: Any) -> None:
    """Adds transformers' logprobs for the served answer to `case.pt`."""
    model, case = load(folder), torch.load(folder / "case.pt")
    ids = torch.cat([case["inputs"]["input_ids"], case["tokens"][None, :-1]], dim=1)
    inputs = case["inputs"] | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def logprobs(model: Any) -> torch.Tensor:
        return model(**inputs, logits_to_keep=len(case["tokens"])).logits[0].log_softmax(-1)

    case["original"], case["logprobs"] = logprobs(original), logprobs(model)
    if folder.name.startswith("FP8"):
        # These schemes also round each layer's inputs to 8 bits, which Tandem does not do.
        for module in model.modules():
            module.quantization_enabled = False  # The weights stay as they were unpacked.
        case["8_bit_inputs"], case["logprobs"] = case["logprobs"], logprobs(model)
    torch.save(case, folder / "case.pt")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["write", "score"])
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("group", type=int)
    parser.add_argument("names", nargs="+")
    given = parser.parse_args()
    for each in given.names:
        if given.step == "write":
            write(each, given.source, given.out / each, given.group)
        else:
            score(given.out / each, load(given.source))
