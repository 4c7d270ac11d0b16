import io
import struct
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageOps

from tandem_core.errors import InvalidMedia
from tests.support.media.drawing import SIZE, WHITE, distance, film, number_on, numbered, remuxed

B_FRAMES = {"x264-params": "bframes=3:b-adapt=0:scenecut=0"}
OPEN_GROUPS = {"x264-params": "bframes=3:b-adapt=0:scenecut=0:open-gop=1"}
REFRESH = {"x264-params": "intra-refresh=1:scenecut=0:bframes=0"}
HEVC = {"x265-params": "log-level=none:bframes=3:b-adapt=0:scenecut=0:pools=none"}
MPEG = {"bf": "2", "sc_threshold": "1000000000"}
KINDS = {
    "mp4": ("mp4", "libx264", {"options": B_FRAMES}),
    "mp4, open groups": ("mp4", "libx264", {"options": OPEN_GROUPS}),
    "mp4, gradual refresh": ("mp4", "libx264", {"options": REFRESH}),
    "mp4, fragments": ("mp4", "libx264", {"muxing": {"movflags": "frag_keyframe+empty_moov"}}),
    "mp4, av1": ("mp4", "libsvtav1", {"options": {"preset": "12"}}),
    "mov, 10-bit hevc": ("mov", "libx265", {"options": HEVC, "pix_fmt": "yuv420p10le"}),
    "mov, prores": ("mov", "prores", {"pix_fmt": "yuv422p10le"}),
    "mkv, open groups": ("matroska", "libx264", {"options": OPEN_GROUPS}),
    "mkv, no index": ("matroska", "libx264", {"options": B_FRAMES, "muxing": {"live": "1"}}),
    "webm, vp8": ("webm", "libvpx", {}),
    "webm, vp9": ("webm", "libvpx-vp9", {"options": {"deadline": "realtime"}}),
    "avi, h264": ("avi", "libx264", {"options": B_FRAMES}),
    "avi, h264 in open groups": ("avi", "libx264", {"options": OPEN_GROUPS}),
    "avi, mpeg4": ("avi", "mpeg4", {"options": MPEG}),
    "avi, mjpeg": ("avi", "mjpeg", {"pix_fmt": "yuvj420p"}),
    "avi, uncompressed": ("avi", "rawvideo", {}),
    "ts": ("mpegts", "libx264", {"options": OPEN_GROUPS}),
    "ts, hevc": ("mpegts", "libx265", {"options": HEVC}),
    "ts, mpeg2": ("mpegts", "mpeg2video", {"options": MPEG}),
    "ts, late start": ("mpegts", "libx264", {"ticks": range(90000, 90050)}),
    "ts, clock wraps": ("mpegts", "libx264", {"ticks": range(2386070, 2386120)}),
    "mpg": ("mpeg", "mpeg2video", {"options": MPEG}),
    "mpg, h264": ("mpeg", "libx264", {"options": B_FRAMES}),
    "flv": ("flv", "libx264", {"options": B_FRAMES}),
    "wmv": ("asf", "wmv2", {}),
    "bare h264": ("h264", "libx264", {"options": OPEN_GROUPS}),
    "bare h264, no reordering": ("h264", "libx264", {"options": {"bf": "0"}}),
    "bare hevc": ("hevc", "libx265", {"options": HEVC}),
    "bare mpeg2": ("mpeg2video", "mpeg2video", {"options": MPEG}),
    "y4m": ("yuv4mpegpipe", "rawvideo", {}),
}


def played(data):
    with av.open(io.BytesIO(data)) as source:
        return [frame.to_image() for frame in source.decode(video=0)]


@pytest.mark.parametrize("kind", KINDS)
def test_seeking_gives_the_pixels_and_times_of_playing_from_the_start(upload, kind):
    container, codec, how = KINDS[kind]
    # As root, SVT-AV1 gives its caller's thread real-time priority for good. Every process that
    # the thread starts later would inherit that, and stall all others on the machine for seconds.
    with ThreadPoolExecutor(1) as thread:
        data = thread.submit(film, 50, container, codec, rate=25, **how).result()
    clip, expected = upload(data), played(data)
    probed = clip.probe(num_frames=-1)

    assert [frame.time_s for frame in probed.frames] == pytest.approx(np.arange(50) / 25, abs=1e-3)
    assert probed.duration_s == pytest.approx(2, abs=1e-3)
    for stride in (slice(None), *(slice(first, None, 7) for first in range(7))):
        pictures = clip.read(probed, probed.frames[stride])
        assert [number_on(picture) for picture in pictures] == list(range(50))[stride]
        assert max(map(distance, pictures, expected[stride])) == 0


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_a_turned_or_mirrored_video_is_upright(upload, container, degrees, mirrored):
    stored = (ImageOps.mirror(numbered(5)) if mirrored else numbered(5)).rotate(
        -degrees, expand=True
    )
    data = film(
        [stored], container, prepare=lambda stream: stream.set_display_rotation(degrees, mirrored)
    )
    assert distance(upload(data).picture(), numbered(5)) < 8


@pytest.mark.parametrize("degrees", [0, 90])
def test_wide_pixels_are_made_square(upload, degrees):
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        stream.set_display_rotation(degrees)

    picture = upload(film([numbered(5, (48, 64))], prepare=prepare)).picture()
    assert distance(picture, numbered(5).rotate(degrees, expand=True)) < 8


@pytest.mark.parametrize(("matrix", "tag"), [("ITU601", 6), ("ITU709", 1), ("BT2020", 9)])
@pytest.mark.parametrize("colour_range", [1, 2], ids=["limited", "full"])
def test_colours_follow_the_videos_matrix_and_range(upload, matrix, tag, colour_range):
    colour = (30, 200, 60)
    frame = av.VideoFrame.from_image(Image.new("RGB", SIZE, colour)).reformat(
        format="yuv420p", dst_colorspace=matrix, dst_color_range=colour_range
    )
    buffer = io.BytesIO()
    with av.open(buffer, "w", "mp4") as output:
        stream = output.add_stream("libx264", 10, {"qp": "0"}, width=SIZE[0], height=SIZE[1])
        stream.codec_context.colorspace, stream.codec_context.color_range = tag, colour_range
        output.mux(stream.encode(frame) + stream.encode())
    assert upload(buffer.getvalue()).picture().getpixel((9, 9)) == pytest.approx(colour, abs=3)


def test_white_in_hdr10_is_white(upload):
    def tag_as_hdr10(stream):
        stream.codec_context.color_trc, stream.codec_context.color_primaries = 16, 9

    reference_white = Image.new("RGB", SIZE, (148, 148, 148))  # 58% of the signal: 203 nits.
    data = film([reference_white], pix_fmt="yuv420p10le", prepare=tag_as_hdr10)
    assert upload(data).picture().getpixel((9, 9)) == pytest.approx(WHITE, abs=5)


@pytest.mark.parametrize(
    ("container", "codec", "pix_fmt"), [("mov", "qtrle", "argb"), ("matroska", "ffv1", "yuva420p")]
)
def test_a_transparent_video_shows_the_background(upload, container, codec, pix_fmt):
    data = film([Image.new("RGBA", SIZE)], container, codec, pix_fmt=pix_fmt)
    assert upload(data).picture(background=(1, 2, 3)).getpixel((9, 9)) == (1, 2, 3)


@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts"])
def test_a_variable_rate_is_sampled_by_time_and_not_by_count(upload, container):
    clip = upload(film(24, container, ticks=[*range(20), 20, 40, 60, 80], options={"bf": "0"}))
    assert clip.numbers(fps=0.5) == [0, 20, 21, 22, 23]
    assert clip.times(fps=0.5) == [0, 2, 4, 6, 8]


def test_a_screen_recording_can_stand_still_for_minutes(upload):
    assert upload(film(3, ticks=[0, 1, 3000])).times() == [0, 0.1, 300]


def test_frames_that_an_avi_drops_keep_their_time(upload):
    assert upload(film(3, "avi", "mpeg4", ticks=[0, 1, 9])).times() == [0, 0.1, 0.9]


def test_a_packet_without_a_picture_leaves_the_one_before_on_show(upload):
    def pause(packets):
        not_coded = av.Packet(bytes.fromhex("000001b6509f"))
        not_coded.pts = not_coded.dts = packets[4].pts + packets[4].duration // 2
        not_coded.time_base = packets[4].time_base
        return [*packets[:5], not_coded, *packets[5:]]

    clip = upload(remuxed(film(8, "mp4", "mpeg4"), "mp4", pause))
    assert clip.numbers(num_frames=-1) == [0, 1, 2, 3, 4, 4, 5, 6, 7]


def test_what_an_edit_list_hides_is_never_sampled(upload):
    def trim(packets):
        for packet in packets:
            lead_in = int(Fraction(13, 10) / packet.time_base)
            packet.pts, packet.dts = packet.pts - lead_in, packet.dts - lead_in
        return packets

    clip = upload(remuxed(film(30, options=B_FRAMES), "mp4", trim))
    assert clip.numbers(num_frames=-1) == list(range(13, 30))
    assert clip.times(num_frames=-1)[:2] == [0, 0.1]
    assert clip.probe().duration_s == 1.7


def test_a_header_that_lies_about_length_is_not_believed(upload):
    avi = bytearray(film(20, "avi", "mpeg4"))
    struct.pack_into("<I", avi, avi.index(b"avih") + 24, 9000)
    struct.pack_into("<I", avi, avi.index(b"strh") + 40, 9000)
    mkv = bytearray(film(20, "matroska"))
    struct.pack_into(">d", mkv, mkv.index(b"\x44\x89\x88") + 3, 300.0)
    for data in (avi, mkv):
        assert upload(data).probe().duration_s == 2
        assert upload(data).numbers(num_frames=4) == [2, 7, 12, 17]


def test_timestamps_that_lost_the_display_order_do_not_shuffle_frames(upload):
    def count_up(packets):
        for packet in packets:
            packet.pts = packet.dts = packet.dts + 10 * packet.duration
        return packets

    clip = upload(remuxed(film(30, options=B_FRAMES), "matroska", count_up))
    assert clip.numbers(num_frames=10) == list(range(1, 30, 3))


def test_frames_with_the_same_timestamp_are_all_kept(upload):
    def stall(packets):
        packets[5].pts = packets[5].dts = packets[4].pts
        return packets

    clip = upload(remuxed(film(12, options={"bf": "0"}), "matroska", stall))
    assert clip.numbers(num_frames=-1) == list(range(12))
    assert (np.diff(clip.times(num_frames=-1)) > 0).all()


@pytest.mark.parametrize("second_start", [0, 5000])
def test_joined_recordings_play_one_after_the_other(upload, second_start):
    later = [numbered(number) for number in range(20, 40)]
    ticks = range(second_start, second_start + 20)
    clip = upload(film(20, "mpegts") + film(later, "mpegts", ticks=ticks))
    assert clip.probe().duration_s == pytest.approx(4)
    assert clip.numbers(num_frames=4) == [5, 15, 25, 35]


def test_a_size_that_changes_mid_stream_is_fitted_to_the_first(upload):
    parts = [[numbered(1)], [numbered(2, (192, 128))], [Image.new("RGB", (64, 64))]]
    data = b"".join(
        film(part * 10, "mpegts", ticks=range(10 * place + 5, 10 * place + 15))
        for place, part in enumerate(parts)
    )
    first, larger, square = upload(data).pictures(num_frames=3)
    assert [number_on(first), number_on(larger)] == [1, 2]
    assert [square.getpixel((x, 32)) for x in (8, 48)] == [WHITE, (0, 0, 0)]


@pytest.mark.parametrize(("codec", "options"), [("libx264", OPEN_GROUPS), ("mpeg2video", MPEG)])
def test_a_capture_that_begins_mid_group_starts_at_its_first_whole_picture(upload, codec, options):
    whole = film(50, "mpegts", codec, rate=25, options=options)
    data = remuxed(whole, "mpegts", lambda packets: packets[3:])
    numbers = upload(data).numbers(num_frames=-1)
    assert numbers == list(range(numbers[0], 50))
    assert 3 < numbers[0] <= 12


def test_a_capture_that_stops_mid_frame_is_read_up_to_its_last_whole_one(upload):
    noise = np.random.default_rng(0).integers(0, 256, (12, 64, 96, 3), np.uint8)
    data = film([Image.fromarray(pixels) for pixels in noise], "mpegts", options={"bf": "0"})
    pictures = upload(data[:-500]).pictures(num_frames=-1)
    assert len(pictures) == 11
    assert max(map(distance, pictures, played(data))) == 0


def with_cover_art(frames):
    buffer = io.BytesIO()
    with av.open(buffer, "w", "mp4") as output:
        cover = output.add_stream("mjpeg", width=320, height=320, pix_fmt="yuvj420p")
        cover.disposition = av.stream.Disposition.attached_pic
        sound = output.add_stream("aac", 8000, layout="mono")
        movie = output.add_stream("libx264", 10, width=96, height=64) if frames else None
        output.mux(cover.encode(av.VideoFrame(320, 320, "yuvj420p")) + cover.encode())
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        output.mux(sound.encode(silence) + sound.encode())
        for number in range(frames):
            output.mux(movie.encode(av.VideoFrame.from_image(numbered(number))))
        output.mux(movie.encode() if movie else [])
    return buffer.getvalue()


def test_cover_art_is_not_mistaken_for_the_video(upload):
    assert upload(with_cover_art(frames=3)).numbers() == [0, 1, 2]
    with pytest.raises(InvalidMedia, match="no video"):
        upload(with_cover_art(frames=0)).probe()
