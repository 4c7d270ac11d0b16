"""Copies a window's frames into a file, without encoding them again."""

from fractions import Fraction
from itertools import pairwise
from pathlib import Path

import av

from tandem.watch.sources.reader.cutter import Cut

_TICKS = 90_000


def write_clip(cut: Cut, path: Path) -> str:
    """The clip's time starts at its keyframe. Returns the suffix that the file should have."""
    first = cut.frames[0]
    track, format_name = first.track, first.track.template.container.format.name
    pts = _distinct([round((frame.time_s - first.time_s) * _TICKS) for frame in cut.frames])
    # RTSP and Matroska carry no decoding times, so they are derived from the display times.
    in_order = sorted(pts)
    delay = max(slot - shown for slot, shown in zip(in_order, pts, strict=True))
    steps = [after - before for before, after in pairwise(in_order)]
    # The last frame stays until the window ends.
    steps.append(max(round((cut.end_s - first.time_s) * _TICKS) - in_order[-1], *steps[-1:], 1))

    options = {"movflags": "faststart", "movie_timescale": str(_TICKS)}
    with av.open(f"file:{path}", "w", format_name, container_options=options) as output:
        stream = output.add_stream_from_template(track.template, opaque=True)
        codec = stream.codec_context
        stream.time_base = time_base = Fraction(1, _TICKS)
        codec.extradata = track.extradata or None
        codec.width, codec.height = track.size
        codec.sample_aspect_ratio = track.template.codec_context.sample_aspect_ratio or Fraction(0)
        if codec.name == "hevc" and cut.frames[-1].track is track and format_name == "mp4":
            codec.codec_tag = "hvc1"  # Safari needs this tag. It allows no change of resolution.
        for frame, shown, slot, step in zip(cut.frames, pts, in_order, steps, strict=True):
            # A new packet has no flags or side data that were meant for the source's container.
            packet = av.Packet(frame.packet)
            packet.stream, packet.time_base = stream, time_base
            packet.pts, packet.dts, packet.duration = shown, slot - delay, step
            packet.is_keyframe = frame.packet.is_keyframe
            if frame.track is not track and frame.packet.has_sidedata("new_extradata"):
                packet.set_sidedata(frame.packet.get_sidedata("new_extradata"))
            output.mux(packet)
    return ".mp4" if format_name == "mp4" else ".mkv"


def _distinct(ticks: list[int]) -> list[int]:
    """Frames that arrive together can have equal times, which a muxer refuses."""
    for before, after in pairwise(sorted(range(len(ticks)), key=ticks.__getitem__)):
        ticks[after] = max(ticks[after], ticks[before] + 1)
    return ticks
