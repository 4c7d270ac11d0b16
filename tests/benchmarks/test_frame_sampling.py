"""The frame sampling benchmark's baseline."""

from benchmarks import frame_sampling
from benchmarks.frame_sampling import checksums, decode_everything, draw_clip, sample
from tandem_encoder.media.types import FrameOptions


def test_the_baseline_gives_the_same_pixels_as_the_encoder(tmp_path, monkeypatch):
    monkeypatch.setattr(frame_sampling, "SECONDS", 1)
    draw_clip(path := tmp_path / "clip.mp4", grain=12)
    sampled = checksums(sample(path, FrameOptions(3)))
    assert len(set(sampled.values())) == 3
    assert checksums(decode_everything(path, sampled)) == sampled
