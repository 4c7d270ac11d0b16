"""Replacements for the video processors of transformers, which need torchvision.

Each one runs the frames through the family's image processor, and arranges the result as the real
video processor does. On synthetic clips, the real ones gave the same ids and grids. Their pixels
differed by under 0.01 of a level on average, and by 8 at most.
"""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from transformers.models.glm4v.image_processing_pil_glm4v import smart_resize

Frames = Sequence[Image.Image]


class FrameProcessor:
    """For SmolVLM, which treats a frame as an image and does not split it into tiles."""

    num_frames = fps = None  # The frames are already sampled.
    model_input_names = ()

    def __init__(self, images: Any) -> None:
        self._images = images

    def __call__(self, videos: Sequence[Frames], video_metadata: Any, **_: Any) -> dict[str, Any]:
        return {**self._pixels(videos), "video_metadata": video_metadata}

    def _pixels(self, videos: Sequence[Frames]) -> dict[str, Any]:
        return dict(self._images(videos, do_image_splitting=False, return_tensors="pt"))


class FramePairs(FrameProcessor):
    """For Qwen2-VL and Qwen2.5-VL, whose pixel limit applies to each frame."""

    def __init__(self, images: Any) -> None:
        super().__init__(images)
        self.merge_size = images.merge_size
        self.temporal_patch_size = images.temporal_patch_size

    def _pixels(self, videos: Sequence[Frames]) -> dict[str, Any]:
        patches, grids = zip(*map(self._patches, videos), strict=True)
        return {"pixel_values_videos": torch.cat(patches), "video_grid_thw": torch.tensor(grids)}

    def _patches(self, frames: Frames) -> tuple[torch.Tensor, list[int]]:
        depth = self.temporal_patch_size
        padding = [frames[-1]] * (-len(frames) % depth)  # Up to a multiple of `depth`.
        images = self._as_images([*frames, *padding])
        _, height, width = images["image_grid_thw"][0].tolist()
        area = self._images.patch_size**2
        # An image repeats in every time slot of a patch. A video has one frame in each slot.
        slots = images["pixel_values"].view(-1, depth, height * width, 3, depth, area)
        patches = torch.stack([slots[:, slot, :, :, slot] for slot in range(depth)], dim=3)
        return patches.flatten(2).flatten(0, 1), [len(patches), height, width]

    def _as_images(self, frames: Frames) -> Any:
        return self._images(frames, return_tensors="pt")


class BudgetedFramePairs(FramePairs):
    """For Qwen3-VL and GLM, whose pixel limit applies to the whole video."""

    def _as_images(self, frames: Frames) -> Any:
        height, width = smart_resize(
            num_frames=len(frames),
            height=frames[0].height,
            width=frames[0].width,
            temporal_factor=self.temporal_patch_size,
            factor=self._images.patch_size * self.merge_size,
            min_pixels=self._images.size["shortest_edge"],
            max_pixels=self._images.size["longest_edge"],
        )
        resized = [frame.resize((width, height), self._images.resample) for frame in frames]
        return self._images(resized, do_resize=False, return_tensors="pt")
