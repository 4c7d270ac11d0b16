"""Reads a video's frames as a player shows them: upright, in RGB, with square pixels."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import av
from av.video.reformatter import VideoReformatter
from PIL import Image

from tandem_core.errors import InvalidMedia
from tandem_encoder.media import formats
from tandem_encoder.media.frame_sampling import choose_frames
from tandem_encoder.media.motion import THUMBNAIL_SIZE
from tandem_encoder.media.pixels import letterbox, to_rgb
from tandem_encoder.media.timeline import Indices
from tandem_encoder.media.types import Colour, Frame, FrameOptions, MediaLimits, MediaProbe
from tandem_encoder.media.video import colour, geometry
from tandem_encoder.media.video.container import Container, reporting_damage
from tandem_encoder.media.video.damage import Damage
from tandem_encoder.media.video.decoder import DecodingFailed, decode_frames
from tandem_encoder.media.video.ffmpeg_log import captured_log
from tandem_encoder.media.video.index import VideoIndex
from tandem_encoder.media.video.packets import read_packets
from tandem_encoder.media.video.truncation import missing_parts


def not_an_image_error(path: Path) -> InvalidMedia:
    Container(path).close()  # Raises a more exact error if the file is not a video either.
    return InvalidMedia("The file is a video, not an image. Send it as a video (video_url).")


def probe_video(path: Path, options: FrameOptions, limits: MediaLimits) -> MediaProbe:
    index, probe = _open(path, limits)
    try:
        return _with_frames(path, index, probe, options)
    except DecodingFailed:  # Motion sampling decodes frames.
        return _with_frames(path, index, probe, replace(options, verify=True))


def _open(path: Path, limits: MediaLimits) -> tuple[VideoIndex, MediaProbe]:
    """The probe has no frames yet."""
    with reporting_damage(), ExitStack() as opened:
        with path.open("rb") as stream:
            is_cut = formats.is_cut_video(stream)
            conversions = ["image sequence"] if formats.image_format(stream) else []
        with captured_log(av.logging.WARNING) as log:
            container = opened.enter_context(closing(Container(path)))
            codec = container.stream.codec_context
            limits.check_size((codec.width, codec.height))
            packets = read_packets(container, log)
        index = VideoIndex(container, packets.rows)
        missing = missing_parts(index, packets, is_cut=is_cut)
        first = index.first_picture
        shape = geometry.shape_of(container, first)
        conversions += [*container.choice.conversions, *colour.colour_conversions(first)]
        conversions += [geometry.DEINTERLACE] if geometry.is_interlaced(container, first) else []
        conversions += [geometry.CROP] if shape.crop else []
    limits.check_size(shape.square_size)
    probe = MediaProbe("video", *geometry.shown_size(shape), index.timeline.duration_s, (), limits)
    warnings = (*container.choice.warnings, *missing, *index.warnings)
    return index, replace(
        probe, video_shape=shape, warnings=warnings, conversions=tuple(conversions)
    )


def _with_frames(
    path: Path, index: VideoIndex, probe: MediaProbe, options: FrameOptions
) -> MediaProbe:
    verify = options.verify or index.shows_damage

    def frames_at(numbers: Indices) -> tuple[Frame, ...]:
        time_s = index.timeline.time_s
        return tuple(Frame(n, time_s(n), index.seek_plan(n, verify)) for n in numbers.tolist())

    def read_frames(numbers: Indices) -> list[Image.Image]:
        return _thumbnails(path, frames_at(numbers), is_verified=verify)

    chosen = choose_frames(index.timeline, options, probe.limits, read_frames)
    if verify:
        damage, window = Damage(path, index), index.timeline.window(options.start_s, options.end_s)
        with reporting_damage():
            chosen = damage.replace_lost(chosen, window)
        if damage.is_found:
            # With handles of their own, cached frames cannot hide the damage from a later request.
            conversions = (*probe.conversions, "conceal damage")
            warnings = (*probe.warnings, *damage.warnings())
            probe = replace(probe, warnings=warnings, conversions=conversions)
    return replace(probe, frames=frames_at(chosen))


def _thumbnails(path: Path, frames: Sequence[Frame], *, is_verified: bool) -> list[Image.Image]:
    scaler, thumbnails = VideoReformatter(), []
    target = {"width": THUMBNAIL_SIZE[0], "height": THUMBNAIL_SIZE[1], "interpolation": "AREA"}
    try:
        for picture in decode_frames(path, frames):
            thumbnails.append(colour.converted(picture, scaler, format="rgb24", **target))
    except DecodingFailed:
        if not (is_verified and thumbnails):
            raise
    # If the end of the video is lost, nothing moves there.
    return thumbnails + thumbnails[-1:] * (len(frames) - len(thumbnails))


def read_video_frames(
    path: Path, probe: MediaProbe, frames: Sequence[Frame], background: Colour
) -> Iterator[Image.Image]:
    shape, converter = probe.video_shape, VideoReformatter()
    assert shape is not None
    with reporting_damage(), closing(decode_frames(path, frames)) as decoded:
        for frame in decoded:
            probe.limits.check_size((frame.width, frame.height))
            needs_filter = geometry.DEINTERLACE in probe.conversions
            progressive = geometry.deinterlaced(frame) if needs_filter else frame
            picture = to_rgb(colour.as_image(progressive, probe.conversions, converter), background)
            picture = geometry.reshaped(picture, shape)
            yield letterbox(picture, (probe.width, probe.height), background)
