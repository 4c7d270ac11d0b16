"""Turns a conversation into model inputs, with the processors of transformers."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import transformers
from PIL import Image

# In transformers 5.17, the top-level import of SmolVLM's image processor needs torchvision.
from transformers.models.glm4v.image_processing_pil_glm4v import Glm4vImageProcessorPil
from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import GotOcr2ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil
from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil

from tandem.verify import videos
from tandem.verify.media import Clip
from tandem_core.model.checkpoint import Checkpoint, Json

Part = str | Image.Image | Clip
Inputs = dict[str, Any]
FOLLOWED_VERSION = (5, 27)  # Of transformers.


class Turn(NamedTuple):
    role: str
    parts: Sequence[Part]


class _Family(NamedTuple):
    processor: str
    image_processor: Any
    frames: type[videos.FrameProcessor]


_GLM = _Family("Glm4vProcessor", Glm4vImageProcessorPil, videos.BudgetedFramePairs)
_QWEN3 = _Family("Qwen3VLProcessor", Qwen2VLImageProcessorPil, videos.BudgetedFramePairs)
_FAMILIES = {
    "smolvlm": _Family("SmolVLMProcessor", SmolVLMImageProcessorPil, videos.FrameProcessor),
    "qwen2_vl": _Family("Qwen2VLProcessor", Qwen2VLImageProcessorPil, videos.FramePairs),
    "qwen2_5_vl": _Family("Qwen2_5_VLProcessor", Qwen2VLImageProcessorPil, videos.FramePairs),
    "qwen3_vl": _QWEN3,
    "qwen3_vl_moe": _QWEN3,
    "qwen3_5": _QWEN3,
    "qwen3_5_moe": _QWEN3,
    "glm4v": _GLM,
    "glm4v_moe": _GLM,
    "internvl": _Family("InternVLProcessor", GotOcr2ImageProcessorPil, videos.FrameProcessor),
}
MODEL_TYPES = tuple(_FAMILIES)


class Processor:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._model_type = checkpoint.config["model_type"]
        family = _FAMILIES[self._model_type]
        images_class = family.image_processor
        folder = checkpoint.path("processor_config.json").parent
        images = images_class.from_pretrained(folder)
        frames = images
        if issubclass(family.frames, videos.FramePairs) and (own := _video_settings(checkpoint)):
            frames = images_class.from_dict(own)
        processor_class = _without_class_checks(getattr(transformers, family.processor))
        settings, _ = processor_class.get_processor_dict(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            checkpoint.path("tokenizer.json").parent, padding_side="left", trust_remote_code=False
        )
        template = checkpoint.other_template or settings.get("chat_template")
        # Given a video part, SmolVLM's processor would switch to a template of its own.
        self._keeps_template = self._model_type == "smolvlm" and bool(checkpoint.other_template)
        self.transformers = processor_class(
            images,
            tokenizer,
            family.frames(frames),
            chat_template=template or tokenizer.chat_template,
            **{name: value for name, value in settings.items() if name.startswith("image_seq_len")},
        )

    def __call__(self, turns: Sequence[Turn], **image_options: Any) -> Inputs:
        """In transformers, SmolVLM and GLM take images or videos, but not both at once."""
        parts = [part for turn in turns for part in turn.parts]
        images = [part for part in parts if isinstance(part, Image.Image)]
        clips = [part for part in parts if isinstance(part, Clip)]
        media: Inputs = {"images": [images], **image_options} if images else {}
        if clips:
            media["videos"] = [clip.frames for clip in clips]
            media["video_metadata"] = [copy.deepcopy(clip.metadata) for clip in clips]
        text = self.text(turns)
        if self._model_type == "internvl" and clips:
            return self._with_internvl_clips(text, parts, image_options)
        if _FAMILIES[self._model_type] is _QWEN3 and is_older_than_followed():
            # Each frame pair gets these markers. Version 5.17 also leaves them around the video.
            text = text.replace("<|vision_start|><|video_pad|><|vision_end|>", "<|video_pad|>")
        return dict(self.transformers(text=[text], return_tensors="pt", **media))

    def text(self, turns: Sequence[Turn]) -> str:
        messages = [{"role": turn.role, "content": self._content(turn.parts)} for turn in turns]
        return str(self.transformers.apply_chat_template(messages, add_generation_prompt=True))

    def _content(self, parts: Sequence[Part]) -> str | list[Json]:
        """GLM-4.1V's template takes only strings from the assistant, and SmolVLM's only lists."""
        if self._keeps_template:
            parts = ["<video>" if isinstance(part, Clip) else part for part in parts]
        texts = [part for part in parts if isinstance(part, str)]
        if len(texts) == len(parts) and self._model_type != "smolvlm":
            return "".join(texts)
        return [
            {"type": "text", "text": part}
            if isinstance(part, str)
            else {"type": "video" if isinstance(part, Clip) else "image"}
            for part in parts
        ]

    def _with_internvl_clips(self, text: str, parts: Sequence[Part], options: Json) -> Inputs:
        """Replaces InternVL's processor, which stacks videos and so needs equal lengths."""
        processor = self.transformers
        media = [part for part in parts if not isinstance(part, str)]
        tiles = [internvl_tiles(processor.image_processor, item, **options) for item in media]
        replacements = (
            processor.replace_video_token({"pixel_values_videos": [each]}, 0)
            if isinstance(item, Clip)
            else processor.replace_image_token({"num_patches": [len(each)]}, 0)
            for item, each in zip(media, tiles, strict=True)
        )
        text = processor.multimodal_pattern.sub(lambda _: next(replacements), text)
        tokens = processor.tokenizer([text], return_tensors="pt")
        return {**tokens, "pixel_values": torch.cat(tiles)}


def is_older_than_followed() -> bool:
    return tuple(map(int, transformers.__version__.split(".")[:2])) < FOLLOWED_VERSION


def internvl_tiles(images: Any, item: Image.Image | Clip, **options: Any) -> torch.Tensor:
    is_image = isinstance(item, Image.Image)
    pictures = item.frames if isinstance(item, Clip) else [item]
    processed = images(pictures, crop_to_patches=is_image, return_tensors="pt", **options)
    return torch.as_tensor(processed["pixel_values"])


def _video_settings(checkpoint: Checkpoint) -> Json:
    nested: Json | None = checkpoint.json("processor_config.json").get("video_processor")
    return nested or checkpoint.json("video_preprocessor_config.json")


def _without_class_checks(processor: Any) -> Any:
    """Returns a subclass that accepts the video processors from videos.py."""

    def validate_unless_video(self: Any, videos: Any = None, **inputs: Any) -> None:
        if videos is None:
            processor.validate_inputs(self, **inputs)

    overrides: dict[str, Any] = {"check_argument_for_proper_class": lambda *_: None}
    if processor.__name__ == "SmolVLMProcessor":
        # In transformers 5.17, this check counts each frame of a video as a video.
        overrides["validate_inputs"] = validate_unless_video
    return type(processor.__name__, (processor,), overrides)
