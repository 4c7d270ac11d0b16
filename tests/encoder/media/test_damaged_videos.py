"""What is mostly there is read, with warnings. What is mostly gone is refused."""

import io

import av
import numpy as np
import pytest
from PIL import Image

from tandem_core.errors import InvalidMedia
from tests.support.media.damaging import cut_in, packets_of, zeroed
from tests.support.media.drawing import SIZE, film, number_on, numbered

IN_ORDER = {"bf": "0", "sc_threshold": "0"}
B_FRAMES = {"x264-params": "bframes=3:b-adapt=0:scenecut=0"}
OPEN_GROUPS = {"x264-params": "bframes=3:b-adapt=0:scenecut=0:open-gop=1"}
HEVC = {"x265-params": "log-level=none:bframes=3:b-adapt=0:scenecut=0:pools=none"}
FRAGMENTS = {"movflags": "frag_keyframe+empty_moov"}
CLUSTER = b"\x1f\x43\xb6\x75"


def seen(clip, **options):
    """Reads as the gateway does. Checks that each frame is the one that belongs at its time."""
    try:
        probe = clip.probe(**options)
        pictures = clip.read(probe)
    except InvalidMedia:
        probe = clip.probe(verify=True, **options)
        pictures = clip.read(probe)
    numbers = [number_on(picture) for picture in pictures]
    assert probe.timestamps_s == pytest.approx([number / 10 for number in numbers])
    return numbers, " ".join(probe.warnings)


def test_a_neighbour_stands_in_for_a_frame_after_a_bad_packet(upload):
    clip = upload(zeroed(film(40, options=IN_ORDER), [14]))
    numbers, warnings = seen(clip, num_frames=4)
    assert numbers == [5, 13, 25, 35]
    assert "damaged from 1.40 s to 2.00 s. Neighbouring frames stand in" in warnings
    assert seen(clip, num_frames=-1)[0] == [*range(14), *range(20, 40)]
    assert seen(clip, start_s=1.8, end_s=2)[0] == [20]
    assert seen(clip, end_s=1)[1] == warnings, "the damage shows without decoding it"
    assert clip.probe().duration_s == 4


@pytest.mark.parametrize("packet", [0, 14, 20, 39])
@pytest.mark.parametrize(
    ("container", "codec", "how"),
    [
        ("mp4", "libx264", {"options": OPEN_GROUPS}),
        ("matroska", "libx264", {"options": B_FRAMES}),
        ("mp4", "libx265", {"options": HEVC}),
        ("webm", "libvpx-vp9", {"options": {"deadline": "realtime"}}),
        ("avi", "mpeg4", {"options": {"sc_threshold": "1000000000", "bf": "2"}}),
        ("avi", "mpeg4", {"options": {"sc_threshold": "1000000000"}}),
        ("avi", "mjpeg", {"pix_fmt": "yuvj420p"}),
    ],
)
def test_a_bad_packet_anywhere_leaves_the_other_frames_at_their_times(
    upload, container, codec, how, packet
):
    data = zeroed(film(40, container, codec, **how), [packet])
    numbers, warnings = seen(upload(data), num_frames=-1)
    assert 20 <= len(numbers) < 40
    assert "damaged from" in warnings


def test_damage_that_ffmpeg_conceals_is_not_passed_on_silently(upload):
    clip = upload(zeroed(film(40, options=IN_ORDER), [10], kept=60))
    with pytest.raises(InvalidMedia, match="damaged"):
        clip.pictures(num_frames=4)
    assert seen(clip, num_frames=4)[0] == [5, 20, 25, 35]
    assert "damaged from 1.00 s to 2.00 s" in seen(clip, sampling="motion", num_frames=4)[1]


def test_motion_sampling_passes_over_a_lost_end(upload):
    clip = upload(zeroed(film(60, options=IN_ORDER), range(35, 60)))
    numbers, warnings = seen(clip, sampling="motion", num_frames=4)
    assert len(numbers) == 4 and max(numbers) < 35
    assert "to 6.00 s" in warnings


def test_long_damage_is_concealed_the_same_way_whichever_frames_are_read(upload):
    clip = upload(zeroed(film(40, options={"g": "99"} | B_FRAMES), [5]))
    probe = clip.probe(num_frames=4)
    assert probe.timestamps_s == [0.5, 1.5, 2.5, 3.5]
    assert "may show errors" in probe.warnings[0]
    assert clip.read(probe) == [clip.read(probe, [frame])[0] for frame in probe.frames]


def test_verifying_an_intact_video_changes_nothing(upload):
    for container in ("mp4", "avi", "mpegts"):
        clip = upload(film(40, container, options=OPEN_GROUPS))
        verified = clip.probe(verify=True)
        assert (verified.warnings, verified.conversions) == ((), ())
        assert clip.read(verified) == clip.pictures()


@pytest.mark.parametrize(("container", "codec"), [("mp4", "libx264"), ("avi", "mpeg4")])
def test_a_video_with_most_packets_bad_is_refused(upload, container, codec):
    with pytest.raises(InvalidMedia, match="of its 40 frames cannot be decoded"):
        seen(upload(zeroed(film(40, container, codec), range(12, 40))))


@pytest.mark.parametrize(
    ("container", "muxing"),
    [
        ("mp4", FRAGMENTS),
        ("matroska", {}),
        ("matroska", {"live": "1"}),
        ("avi", {}),
        ("flv", {}),
        ("nut", {}),
    ],
)
def test_a_video_that_lost_its_end_is_read_up_to_there(upload, container, muxing):
    whole = film(40, container, muxing=muxing, options=IN_ORDER)
    numbers, warnings = seen(upload(cut_in(whole, 35)), num_frames=-1)
    assert numbers == list(range(35))
    assert "truncated. The first 3.50 s" in warnings
    assert upload(whole).probe().warnings == ()


def test_a_fragmented_mp4_may_end_anywhere_in_a_fragment(upload):
    data = film(40, muxing=FRAGMENTS, options=IN_ORDER)
    for end in range(data.rindex(b"moof") + 4, data.rindex(b"mdat") + 40, 10):
        numbers, warnings = seen(upload(data[:end]), num_frames=2)
        assert numbers == [7, 22] and "truncated" in warnings


def test_an_flv_that_ends_outside_a_frame_is_truncated_too(upload):
    assert "truncated" in seen(upload(film(40, "flv", options=IN_ORDER)[:-7]))[1]


@pytest.mark.parametrize("stray", [b"\n", b"\0", b"\r\n", b"--boundary--\r\n" * 3])
def test_stray_bytes_after_an_flv_are_no_truncation(upload, stray):
    data = film(40, "flv", options=IN_ORDER) + stray
    assert seen(upload(data), num_frames=-1) == (list(range(40)), "")


@pytest.mark.parametrize(
    ("container", "codec", "size"),
    [
        ("ogg", "libvpx", SIZE),
        ("nut", "mpeg4", SIZE),
        ("yuv4mpegpipe", "rawvideo", SIZE),
        ("vob", "mpeg2video", SIZE),
        ("dv", "dvvideo", (720, 576)),
    ],
)
def test_a_cut_has_a_warning_in_a_file_that_declares_no_length(upload, container, codec, size):
    count = 7 if container == "dv" else 120
    data = film([numbered(number, size) for number in range(count)], container, codec, rate=25)
    assert upload(data).probe().warnings == ()
    for percent in range(61, 80, 3):
        clip = upload(data[: len(data) * percent // 100])
        probe = clip.probe(num_frames=-1)
        numbers = [number_on(picture) for picture in clip.read(probe)]
        assert count // 3 < len(numbers) < count and numbers == list(range(len(numbers)))
        [warning] = probe.warnings
        assert f"truncated. The first {len(numbers) / 25:.2f} s" in warning


def test_a_bare_stream_shows_its_cut_when_the_last_frame_is_read(upload):
    noise = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)
    data = film([*map(numbered, range(40)), Image.fromarray(noise)], "h264", options=IN_ORDER)
    numbers, warnings = seen(upload(data[:-500]), num_frames=-1)
    assert numbers == list(range(40)) and "damaged from 4.00 s to 4.10 s" in warnings


def test_a_recording_that_stopped_between_two_clusters_has_a_warning(upload):
    buffer = io.BytesIO()
    with av.open(buffer, "w", "matroska", {"cluster_time_limit": "500"}) as output:
        stream = output.add_stream("libx264", 10, IN_ORDER, width=96, height=64)
        for number in range(40):
            output.mux(stream.encode(av.VideoFrame.from_image(numbered(number))))
        output.mux(stream.encode())
        before_the_power_cut = buffer.getvalue()
    numbers, warnings = seen(upload(before_the_power_cut), num_frames=-1)
    assert len(numbers) > 20 and "truncated" in warnings


def test_a_hole_in_matroska_is_skipped_unless_it_is_most_of_the_file(upload):
    data = film(100, "matroska", options=IN_ORDER, muxing={"cluster_time_limit": "999"})
    packets = packets_of(data)

    def with_hole(first, last):
        start, stop = data.rindex(CLUSTER, 0, packets[first].pos), packets[last].pos
        return upload(data[:start] + bytes(stop - start) + data[stop:])

    numbers, warnings = seen(with_hole(20, 25), num_frames=-1)
    assert numbers == [*range(19), *range(30, 100)]
    assert "damaged" in warnings
    with pytest.raises(InvalidMedia, match="over half"):
        with_hole(10, 85).probe()


@pytest.mark.parametrize(
    ("container", "codec", "muxing"),
    [("flv", "libx264", {}), ("ogg", "libvpx", {"page_duration": "1"}), ("mxf", "mpeg2video", {})],
)
def test_a_hole_that_a_demuxer_skips_has_a_warning(upload, container, codec, muxing):
    data = film(50, container, codec, rate=25, options={"bf": "0"}, muxing=muxing)
    assert upload(data).probe().warnings == ()
    start, stop = (packet.pos + 24 for packet in packets_of(data)[23:28:4])
    clip = upload(data[:start] + bytes(stop - start) + data[stop:])
    probe = clip.probe(num_frames=-1)
    assert "parts that cannot be read" in probe.warnings[0]
    numbers = [number_on(picture) for picture in clip.read(probe)]
    assert probe.timestamps_s == pytest.approx([number / 25 for number in numbers])


def test_a_truncated_mxf_has_a_warning(upload):
    data = film(50, "mxf", "mpeg2video", rate=25)
    assert "truncated" in upload(data[: packets_of(data)[40].pos]).probe().warnings[0]


def test_frames_lost_just_after_a_keyframe_are_not_taken_for_a_join(upload):
    data = film(40, "mpegts", options=IN_ORDER)
    start, stop = (packet.pos for packet in packets_of(data)[21:26:4])
    numbers, warnings = seen(upload(data[:start] + data[stop:]), num_frames=-1)
    assert numbers[-10:] == list(range(30, 40)) and "damaged from" in warnings


def test_damage_in_an_open_hevc_group_spares_the_next_group(upload):
    data = film(60, "mp4", "libx265", options=HEVC)
    second, third = [n for n, packet in enumerate(packets_of(data)) if packet.is_keyframe][1:3]
    numbers, _ = seen(upload(zeroed(data, range(second + 2, third))), num_frames=-1)
    assert numbers[-40:] == list(range(20, 60))


def test_the_frames_after_a_hole_in_an_avi_keep_their_times(upload):
    data = film(40, "avi", options=IN_ORDER)
    start, stop = (packet.pos - 8 for packet in packets_of(data)[13:18:4])
    numbers, warnings = seen(upload(data[:start] + bytes(stop - start) + data[stop:]), fps=1)
    assert numbers == [0, 10, 20, 30]
    assert "damaged from 1.20 s to 2.00 s" in warnings


def test_bytes_that_a_network_dropped_from_a_transport_stream_are_noticed(upload):
    noise = np.random.default_rng(0).integers(0, 256, (40, 32, 96, 3), np.uint8)
    pictures = [numbered(number) for number in range(40)]
    for picture, pixels in zip(pictures, noise, strict=True):
        picture.paste(Image.fromarray(pixels))
    data = film(pictures, "mpegts", options=IN_ORDER)
    lost = packets_of(data)[14].pos + 188
    numbers, warnings = seen(upload(data[:lost] + data[lost + 188 :]), num_frames=4)
    assert numbers[1] in (12, 13) and "damaged from" in warnings
    assert "truncated" in seen(upload(data[:-500]))[1]


@pytest.mark.parametrize(
    ("second_start", "event"), [(320, "pauses for 30.0 s"), (0, "goes back by 2.0 s")]
)
def test_a_jump_in_a_transport_streams_clock_has_a_warning(upload, second_start, event):
    later = [numbered(number) for number in range(20, 40)]
    ticks = range(second_start, second_start + 20)
    data = film(20, "mpegts", options=IN_ORDER) + film(
        later, "mpegts", ticks=ticks, options=IN_ORDER
    )
    [warning] = upload(data).probe().warnings
    assert f"At 2.00 s the recording's clock {event}" in warning
    assert seen(upload(data), num_frames=4)[0] == [5, 15, 25, 35]
