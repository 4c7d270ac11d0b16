"""Decides whether a video with missing bytes is read, with a warning, or refused."""

import numpy as np

from tandem_core.errors import InvalidMedia
from tandem_encoder.media.video.index import VideoIndex
from tandem_encoder.media.video.packets import PacketList


def missing_parts(index: VideoIndex, packets: PacketList, *, is_cut: bool) -> list[str]:
    """Returns warnings, and raises if over half is missing. `is_cut` is what the headers show."""
    is_cut |= packets.is_cut
    if _skipped_bytes(packets, index.container.size) > index.container.size / 2:
        raise InvalidMedia("The video is damaged: over half of the file cannot be read.")
    if not (is_cut or packets.has_skipped):
        return []
    read_s, declared_s = index.timeline.duration_s, index.container.declared_duration_s
    if read_s < declared_s / 2:
        raise InvalidMedia(
            f"The video is truncated or damaged: only {read_s:.2f} s of {declared_s:.2f} s is left."
        )
    if not is_cut:
        return ["The file has parts that cannot be read. They are skipped."]
    whole = f" of {declared_s:.2f} s" if declared_s > read_s + 0.01 else ""
    return [f"The file is truncated. The first {read_s:.2f} s{whole} are read."]


def _skipped_bytes(packets: PacketList, file_size: int) -> float:
    rows = packets.rows
    gaps = np.diff(rows["offset"], append=file_size) - rows["size"]
    # A parser can put the flag on the packet before the one that has the hole.
    is_hole = rows["partial"] | np.append(False, rows["partial"][:-1])
    is_hole[-1] |= packets.has_skipped
    return float(np.nansum(gaps[is_hole]))
