"""The reference that a server is compared with: the processor and model of transformers."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tandem.verify import models, original_internvl, processors
from tandem.verify.processors import Inputs, Turn
from tandem_core.errors import StartupError
from tandem_core.model.checkpoint import Checkpoint


class Reference:
    def __init__(
        self, checkpoint: Checkpoint, dtype: torch.dtype = torch.float32, device: str = "cpu"
    ) -> None:
        model_type = checkpoint.config.get("model_type")
        self.processor: processors.Processor | original_internvl.Processor
        self.unchecked: list[str] = []  # What this reference cannot check.
        if model_type == original_internvl.MODEL_TYPE:
            self.processor = original_internvl.Processor(checkpoint)
            self.unchecked.append(
                "the prompt's format and tokenization. transformers has neither for InternVL's "
                "original format, so it took the served ids and checked only the placeholders"
            )
        elif model_type in processors.MODEL_TYPES:
            self.processor = processors.Processor(checkpoint)
        else:
            raise StartupError(f"There is no reference for models of type {model_type}.")
        if models.is_quantized(checkpoint):
            self.unchecked.append(
                "how quantised weights are unpacked. Tandem's code did that for both"
            )
        if checkpoint.adapter:
            self.unchecked.append("how the adapter is merged. Tandem's code did that for both")
        self._dtype, self._device = dtype, torch.device(device)
        self.model = models.load(checkpoint, dtype, self._device)

    def inputs(self, turns: Sequence[Turn], served_ids: Sequence[int], **options: Any) -> Inputs:
        """`options` go to the image processor. Only original InternVL needs `served_ids`."""
        if isinstance(self.processor, original_internvl.Processor):
            return self.processor(turns, served_ids, **options)
        return self.processor(turns, **options)

    @torch.no_grad()
    def logprobs(self, inputs: Inputs, answer: Sequence[int]) -> Tensor:
        """Teacher-forced logprobs for each token of `answer`: [len(answer), vocabulary]."""
        self.reset()
        on_device = {name: self._to_device(name, value) for name, value in inputs.items()}
        output = self.model(**on_device, use_cache=True, logits_to_keep=1)
        logits = [output.logits[0]]
        # Run the answer separately, or a placeholder token in it would be treated as media.
        answer_ids = torch.tensor([answer[:-1]], device=self._device)
        uses_ntk = inputs["input_ids"].shape[1] + len(answer) > self._ntk_threshold
        name = "cache" if "cache" in output else "past_key_values"  # The name in older versions.
        cache = {name: output[name]}
        step = 1 if uses_ntk else len(answer)
        for start in range(0, len(answer) - 1, step):
            output = self.model(input_ids=answer_ids[:, start : start + step], **cache)
            logits.append(output.logits[0])
        return torch.cat(logits).float().log_softmax(-1).cpu()

    def reset(self) -> None:
        """Clears what the model keeps between prompts: the M-RoPE offset and NTK frequencies."""
        self.model.model.rope_deltas = None
        if self._ntk_threshold < math.inf:
            start = torch.zeros((1, 1), device=self._device)
            self.model.get_decoder().rotary_emb(start, start.long())

    @property
    def _ntk_threshold(self) -> float:
        """Beyond this length, dynamic NTK changes the RoPE frequencies at every step."""
        text = self.model.config.get_text_config()
        is_dynamic = text.rope_parameters["rope_type"] == "dynamic"
        return float(text.max_position_embeddings if is_dynamic else math.inf)

    def _to_device(self, name: str, value: Tensor) -> Tensor:
        is_pixels = name.startswith("pixel_values")
        return value.to(self._device, self._dtype if is_pixels else value.dtype)
