"""Adapters that PEFT itself writes."""

import peft
import torch
from transformers import AutoModelForImageTextToText


def attached(model, **settings):
    torch.manual_seed(0)
    base = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    return peft.get_peft_model(base, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | settings))


def write(model, folder, **settings):
    """Saves an adapter with random values. Returns PEFT's model, in which it is not merged."""
    adapted = attached(model, **settings)
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    return adapted.eval()
