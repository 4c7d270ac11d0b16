"""A damaged video through all tiers."""

import subprocess

from tests.support.media.damaging import zeroed
from tests.support.media.drawing import film
from tests.support.messages import user, video
from tests.support.tiers.cluster import PATIENCE_S, TANDEM

# The packet's start is intact, so only decoding shows the damage.
DAMAGED = zeroed(film(40, options={"bf": "0", "sc_threshold": "0"}), [10], kept=60)


def test_the_answer_and_the_warnings_do_not_depend_on_what_is_cached(server):
    def ask(salt, **options):
        reply = server.ask(user(video(DAMAGED, **options)), cache_salt=salt, n=2)
        return reply["media"][0], reply["choices"]

    report, _ = cold = ask("cold", num_frames=4)
    assert report["timestamps_s"] == [0.5, 2, 2.5, 3.5]
    assert "damaged from 1.00 s to 2.00 s" in report["warnings"][0]
    assert ask("cold", num_frames=4) == cold
    assert ask("warm", num_frames=2, start_s=2)[0]["timestamps_s"] == [2.5, 3.5]
    assert ask("warm", num_frames=4) == cold


def test_ask_prints_the_warnings(server, tmp_path):
    (tmp_path / "bad.mp4").write_bytes(DAMAGED)
    command = [*TANDEM, "ask", "Hi", "bad.mp4", "--num-frames=4", "--max-tokens=1"]
    command.append(f"--server={server.tiers[0].address}")
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=PATIENCE_S)
    assert b"bad.mp4: Warning: The video is damaged" in result.stderr


def test_the_openapi_schema_lists_what_a_report_has(server):
    [report] = server.ask(user(video(DAMAGED, num_frames=1)))["media"]
    schemas = server.http.get("/openapi.json").json()["components"]["schemas"]
    assert schemas["MediaReport"]["properties"].keys() == report.keys()
