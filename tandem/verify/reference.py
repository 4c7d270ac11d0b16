"""transformers' processor and model, given the same conversation as a server."""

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
        self.unchecked: list[str] = []  # What agreeing with this reference does not show.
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
            self.unchecked.append("how AWQ weights are unpacked. Tandem's code did that for both")
        self._dtype, self._device = dtype, torch.device(device)
        self.model = models.load(checkpoint, dtype, self._device)

    def inputs(self, turns: Sequence[Turn], served_ids: Sequence[int], **options: Any) -> Inputs:
        """`options` are the image processor's. Only InternVL's original format needs the ids."""
        if isinstance(self.processor, original_internvl.Processor):
            return self.processor(turns, served_ids, **options)
        return self.processor(turns, **options)

    @torch.no_grad()
    def logprobs(self, inputs: Inputs, answer: Sequence[int]) -> Tensor:
        """[len(answer), vocabulary]: each place's, given the answer's own tokens before it."""
        self.forget()
        placed = {name: self._placed(name, value) for name, value in inputs.items()}
        output = self.model(**placed, use_cache=True, logits_to_keep=1)
        logits = [output.logits[0]]
        # Apart from the prompt, or a placeholder in the answer would be taken for media.
        fed = torch.tensor([answer[:-1]], device=self._device)
        is_stretched = inputs["input_ids"].shape[1] + len(answer) > self._unstretched_length
        name = "cache" if "cache" in output else "past_key_values"  # In older versions.
        cache = {name: output[name]}
        step = 1 if is_stretched else len(answer)
        for start in range(0, len(answer) - 1, step):
            output = self.model(input_ids=fed[:, start : start + step], **cache)
            logits.append(output.logits[0])
        return torch.cat(logits).float().log_softmax(-1).cpu()

    def forget(self) -> None:
        """The model keeps its last prompt's position offset, and its longest's frequencies."""
        self.model.model.rope_deltas = None
        if self._unstretched_length < math.inf:
            start = torch.zeros((1, 1), device=self._device)
            self.model.get_decoder().rotary_emb(start, start.long())

    @property
    def _unstretched_length(self) -> float:
        """Past this, dynamic NTK gives each step frequencies of its own."""
        text = self.model.config.get_text_config()
        is_dynamic = text.rope_parameters["rope_type"] == "dynamic"
        return float(text.max_position_embeddings if is_dynamic else math.inf)

    def _placed(self, name: str, value: Tensor) -> Tensor:
        is_pixels = name.startswith("pixel_values")
        return value.to(self._device, self._dtype if is_pixels else value.dtype)
