"""Chooses the video track to read, when a file has several."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import av
from av.container import InputContainer

from tandem_core.errors import InvalidMedia
from tandem_core.runtime.video import decodable_tracks, track_rank, video_tracks

# A track holds stills if another has this many times its frames.
_CLIP_TO_STILLS = 10
_FEW_STILLS = 4  # A motion photo may have this many, beside a clip that is only three times longer.


@dataclass(frozen=True, slots=True)
class TrackChoice:
    index: int
    warnings: tuple[str, ...] = ()
    conversions: tuple[str, ...] = ()
    has_read_packets: bool = False


def choose_track(source: InputContainer) -> TrackChoice:
    """Takes the default track, or else the largest. A clip goes before any track of stills."""
    videos, decodable = video_tracks(source), decodable_tracks(source)
    if not videos:
        sound = ", only sound" if source.streams.audio else ""
        raise InvalidMedia(f"The file has no video stream{sound}.")
    if not decodable:
        raise InvalidMedia("The video's codec is not supported. Convert it to H.264.")
    if len(videos) == 1:
        return TrackChoice(videos[0].index)

    frames = _count_frames(source, videos)
    most = max(frames[stream.index] for stream in decodable)
    enough = min(most, 1 + max(1, most // _CLIP_TO_STILLS, min(_FEW_STILLS, most // 3)))
    chosen = max((stream for stream in decodable if frames[stream.index] >= enough), key=track_rank)
    conversions = () if chosen is max(decodable, key=track_rank) else (f"track {chosen.index}",)
    clips = [stream for stream in videos if stream is chosen or frames[stream.index] > 1]
    warning = (
        f"The file has {len(clips)} video tracks. Only track {clips.index(chosen) + 1} "
        f"({chosen.codec_context.width}x{chosen.codec_context.height}) is read."
    )
    warnings = (warning,) if len(clips) > 1 else ()
    return TrackChoice(chosen.index, warnings, conversions, has_read_packets=True)


def _count_frames(source: InputContainer, videos: list[av.VideoStream]) -> Counter[int]:
    frames: Counter[int] = Counter()
    # Listing the chosen track's packets meets the same errors, and deals with them.
    with suppress(av.FFmpegError, OSError, IndexError):
        for packet in source.demux(videos):
            frames[packet.stream.index] += bool(packet.size)
    return frames
