import json

import psutil
import pytest
import trustme

import tandem
from tests.e2e.security.guarded import ALICE, BOB, issue, run
from tests.support.messages import scene

pytestmark = pytest.mark.slow


@pytest.fixture
def server_flags(guarded):
    return f"--server={guarded.address}", f"--ssl-ca-certs={guarded.api_tls / 'ca.crt'}"


def test_ask_takes_a_key_from_its_flag_or_the_environment(guarded, server_flags):
    asking = ("ask", "Hi", "--max-tokens=5", *server_flags)
    with guarded.client() as client:
        expected = client.ask("Hi", max_tokens=5, temperature=0).text + "\n"
    assert run(*asking, f"--api-key={ALICE}").stdout == expected
    assert run(*asking, TANDEM_API_KEY=BOB).stdout == expected
    refused = run(*asking)
    assert refused.returncode == 1 and "needs an API key" in refused.stderr
    assert "needs --server" in run("ask", "Hi", server_flags[1]).stderr


def test_verify_reaches_a_guarded_server(guarded, server_flags, tmp_path):
    scene().save(tmp_path / "a.png")
    ended = run("verify", guarded.model, tmp_path / "a.png", *server_flags, TANDEM_API_KEY=ALICE)
    assert ended.returncode == 0, ended.stdout + ended.stderr


def test_batch_is_refused_with_a_wrong_key_and_runs_with_a_right_one(server_flags, tmp_path):
    (pictures := tmp_path / "pictures").mkdir()
    scene().save(pictures / "a.png")
    output = tmp_path / "out.jsonl"
    job = ["batch", pictures, f"--output={output}", "--prompt=What?", "--max-tokens=3"]
    job += server_flags
    refused = run(*job, TANDEM_API_KEY="mallory")
    assert refused.returncode == 2 and "not one of this server's" in refused.stderr
    assert run(*job, TANDEM_API_KEY=ALICE).returncode == 0
    assert json.loads(output.read_text())["usage"]
    assert not any(ALICE in file.read_text() for file in tmp_path.glob("out*"))


def test_launch_with_every_guard_keeps_its_keys_off_command_lines(
    tiny, tier_tls, tmp_path, monkeypatch
):
    api_tls = issue(tmp_path / "api_tls", trustme.CA().create_child_ca(), "public.test")
    monkeypatch.setenv("TANDEM_SSL_CERTFILE", str(api_tls / "tls.crt"))
    monkeypatch.setenv("TANDEM_API_KEY", "overridden")
    guards = {"api_key": [ALICE, BOB], "ssl_keyfile": api_tls / "tls.key", "tier_tls_dir": tier_tls}
    before = psutil.Process().children(recursive=True)
    with tandem.launch(tiny, **guards) as client:
        assert client.ask("What?", scene(), max_tokens=3).usage.image_tokens
        trusting = {"ssl_ca_certs": api_tls / "ca.crt", "ssl_server_name": "public.test"}
        with tandem.Client(client.address, api_key=BOB, **trusting) as bobs:
            assert bobs.describe()
        with (
            tandem.Client(client.address, **trusting) as other,
            pytest.raises(tandem.InvalidApiKey),
        ):
            other.describe()
        children = [c for c in psutil.Process().children(recursive=True) if c not in before]
        assert not any(ALICE in " ".join(child.cmdline()) for child in children)
        [holder] = (child for child in children if "TANDEM_API_KEY" in child.environ())
        assert "gateway" in holder.cmdline()


@pytest.mark.parametrize("command", ["gateway", "serve"])
@pytest.mark.parametrize(
    ("arguments", "variables", "complaint"),
    [
        ([], {"TANDEM_API_KEY": ""}, "--api-key (TANDEM_API_KEY) is empty"),
        (["--api-key=hunter2,"], {}, "API key 2 of 2 is empty"),
        (["--ssl-certfile=nothing.pem"], {}, "Cannot read nothing.pem"),
    ],
)
def test_a_bad_guard_stops_the_start(tiny, command, arguments, variables, complaint):
    ended = run(command, tiny, *arguments, **variables)
    assert ended.returncode == 1 and complaint in ended.stderr
    assert "hunter2" not in ended.stderr and "Traceback" not in ended.stderr
