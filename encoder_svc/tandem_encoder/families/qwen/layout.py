"""How the Qwen-VL models write images and videos in a prompt, and position frames in time."""

import math
from collections.abc import Iterator

import numpy as np

from tandem_core.errors import InvalidRequest
from tandem_core.model.checkpoint import Checkpoint
from tandem_core.v1.media_pb2 import FRAME_SAMPLING_KEYFRAMES, FRAME_SAMPLING_MOTION, MediaOptions
from tandem_encoder.families.common.base import Unit
from tandem_encoder.families.common.processor import SIGLIP
from tandem_encoder.families.dynamic_resolution.layout import DynamicResolutionFamily, Grid, Pair
from tandem_encoder.families.dynamic_resolution.smart_resize import PixelBounds
from tandem_encoder.media.types import MediaProbe

_START, _END = "<|vision_start|>", "<|vision_end|>"
_MAX_TIME_POSITION = 1 << 24  # RoPE angles are float32, which holds integers exactly up to here.


class Qwen2VL(DynamicResolutionFamily):
    tower_class = "qwen.tower:Qwen2Tower"
    around_image = _START, _END
    image_marker = f"{_START}<|image_pad|>{_END}"
    video_marker = f"{_START}<|video_pad|>{_END}"
    default_image_bounds = default_video_bounds = PixelBounds(3136, 12845056)

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._video_placeholder = self._token_id("video_token_id")

    def placeholder_token_id(self, probe: MediaProbe) -> int:
        return self._video_placeholder if probe.kind == "video" else self.placeholder

    def _video(
        self, pairs: list[Pair], grid: Grid, probe: MediaProbe, options: MediaOptions
    ) -> Iterator[str | Unit]:
        yield _START
        for pair, time in zip(pairs, self._times(pairs, probe, options), strict=True):
            yield grid.unit(pair, time, is_last=pair is pairs[-1])
        yield _END

    def _times(self, pairs: list[Pair], probe: MediaProbe, options: MediaOptions) -> list[int]:
        """Each pair's position on the time axis of M-RoPE."""
        return list(range(len(pairs)))


class Qwen25VL(Qwen2VL):
    tower_class = "qwen.tower:Qwen25Tower"

    def _times(self, pairs: list[Pair], probe: MediaProbe, options: MediaOptions) -> list[int]:
        per_second = self.vision_config.get("tokens_per_second", 4)
        if options.sampling in (FRAME_SAMPLING_KEYFRAMES, FRAME_SAMPLING_MOTION):
            # These frames are not evenly spaced, so each pair is placed by its own timestamp.
            since_s = np.array([pair[0].time_s for pair in pairs]) - pairs[0][0].time_s
            times = since_s.round(6) * per_second
        else:
            # Space the pairs evenly over the sampled window, in float32 as transformers does.
            window_s = min(options.end_s or math.inf, probe.duration_s or 0) - options.start_s
            pair_s = np.float32(self._depth * window_s / len(probe.frames))
            times = np.arange(len(pairs), dtype=np.float32) * (pair_s * np.float32(per_second))
        if times[-1] > _MAX_TIME_POSITION:
            raise InvalidRequest(
                f"The frames span {times[-1] / per_second:,.0f} s, and this model places them in "
                f"at most {_MAX_TIME_POSITION / per_second:,.0f} s. Take less of it (start_s, "
                "end_s), or give sampled frames a higher fps."
            )
        return [int(time) for time in times]


class Qwen3VL(Qwen2VL):
    tower_class = "qwen.tower:Qwen3Tower"
    default_patch_size = 16
    default_normalisation = SIGLIP
    default_image_bounds = PixelBounds(65536, 16777216)
    default_video_bounds = PixelBounds(4096, 25165824, is_for_clip=True)

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.planes = 1 + len(self.vision_config.get("deepstack_visual_indexes", (8, 16, 24)))

    def _video(
        self, pairs: list[Pair], grid: Grid, probe: MediaProbe, options: MediaOptions
    ) -> Iterator[str | Unit]:
        for pair in pairs:
            yield f"<{(pair[0].time_s + pair[-1].time_s) / 2:.1f} seconds>{_START}"
            yield grid.unit(pair)
            yield _END


class Qwen35(Qwen3VL):
    tower_class = "qwen.tower:Qwen35Tower"

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.planes = 1
