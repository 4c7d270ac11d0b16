"""Runs the rendered containers' commands, environment and probes as local processes."""

import json
import shutil
import ssl
from dataclasses import dataclass

import httpx
import pytest
import trustme

from tests.deploy.chart import EXAMPLES, TIERS, Release
from tests.deploy.kubelet import Kubelet
from tests.support.messages import clip, image, scene, user
from tests.support.metrics import names_exported
from tests.support.tiers.cluster import PATIENCE_S, body_of

pytestmark = pytest.mark.slow

PROMPT = "Is $(HOME) worth $$5; or `less`?"
VALUES = (
    EXAMPLES["cpu-trial"],
    EXAMPLES["batch"],
    {
        "model": "maker/tiny",
        "modelClaim": "models",
        "env": {"HF_HUB_OFFLINE": 1},
        "secrets": {"hubToken": "hub-token"},
        "monitoring": {"serviceMonitor": True},
        "batch": {"flags": {"prompt": PROMPT, "max-tokens": 4, "num-frames": 2}},
        "gateway": {"flags": {"api-server-count": 2}},
        "decoder": {"resources": {"requests": {"cpu": "500m"}, "limits": {"cpu": 3}}},
    },
    {tier: {"autoscaling": {"enabled": True}} for tier in TIERS},
)


@dataclass
class Installed:
    kubelet: Kubelet
    pods: dict
    ready_alone: bool
    alive_alone: bool

    def ask(self, *messages, key):
        trust = ssl.create_default_context(cafile=self.secret("tandem-gateway-tls", "ca.crt"))
        return httpx.post(
            self.pods["gateway"].url("https", "http") + "/v1/chat/completions",
            json=body_of(messages, {}),
            headers={"Authorization": f"Bearer {key}"} if key else {},
            **{"verify": trust, "trust_env": False, "timeout": PATIENCE_S},
        )

    def secret(self, name, key):
        return self.kubelet.secrets[name] / key

    def run_shard(self, index, release=None):
        pod = self.kubelet.start("batch", release, JOB_COMPLETION_INDEX=str(index))
        return pod.process.wait(PATIENCE_S), pod.log.read_text()


def tls_secret(*names):
    authority = trustme.CA()
    issued = authority.issue_cert(*names)
    pems = authority.cert_pem, issued.cert_chain_pems[0], issued.private_key_pem
    return dict(zip(("ca.crt", "tls.crt", "tls.key"), (pem.bytes() for pem in pems), strict=True))


def hub_cache(folder, model):
    cached, commit = folder / "models--maker--tiny", "0" * 40
    shutil.copytree(model, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    return folder


@pytest.fixture(scope="module")
def installed(tiny, tmp_path_factory):
    new_folder = tmp_path_factory.mktemp
    claims = {"models": hub_cache(new_folder("models"), tiny)}
    with Kubelet(Release(*VALUES), new_folder("pods"), {}, claims) as kubelet:
        secrets = {
            "hub-token": {"token": b"unused"},
            "tandem-api-keys": {"api-key": b"for-people,for-the-job\n"},
            "tandem-batch-key": {"api-key": b"for-the-job\n"},
            "wrong-key": {"api-key": b"for-nobody"},
            "tandem-tier-tls": tls_secret("tandem"),
            "tandem-gateway-tls": tls_secret(*kubelet.hosts(), kubelet.addresses["gateway"]),
        }
        for name, files in secrets.items():
            kubelet.secrets[name] = new_folder(name)
            for key, data in files.items():
                (kubelet.secrets[name] / key).write_bytes(data)

        gateway = kubelet.start("gateway")
        gateway.wait_for("startupProbe")
        alone = gateway.passes("readinessProbe"), gateway.passes("livenessProbe")
        pods = {tier: kubelet.start(tier) for tier in ("decoder", "encoder")} | {"gateway": gateway}
        for pod in pods.values():
            pod.wait_for("startupProbe")
            pod.wait_for("readinessProbe")
        yield Installed(kubelet, pods, *alone)

        for pod in pods.values():
            pod.process.terminate()
            assert pod.process.wait(PATIENCE_S) == 0, pod.log.read_text()
            assert "Traceback" not in pod.log.read_text()


@pytest.fixture
def videos(installed, tmp_path):
    """The Job's volume, with its manifest."""
    installed.kubelet.claims["videos"] = tmp_path
    for number in range(8):
        (tmp_path / f"{number}.mp4").write_bytes(clip(number))
    rows = (json.dumps({"path": f"{number}.mp4"}) + "\n" for number in range(8))
    (tmp_path / "videos.jsonl").write_text("".join(rows))
    return tmp_path


def test_a_caller_with_a_key_gets_an_answer_about_an_image(installed):
    question = user(image(scene()), "What is this?")

    usage = installed.ask(question, key="for-people").raise_for_status().json()["usage"]
    assert usage["completion_tokens"] == 24
    assert usage["prompt_tokens_details"]["image_tokens"] > 0
    assert [installed.ask(question, key=key).status_code for key in ("", "other")] == [401, 401]
    assert all(pod.passes("livenessProbe") for pod in installed.pods.values())


def test_a_gateway_without_the_other_tiers_is_not_ready_but_is_not_restarted(installed):
    assert (installed.ready_alone, installed.alive_alone) == (False, True)


@pytest.mark.parametrize("tier", TIERS[1:])
def test_tiers_speak_tls(installed, tier):
    url = httpx.URL(installed.pods[tier].url("https", "grpc"))
    assert "BEGIN CERTIFICATE" in ssl.get_server_certificate((url.host, url.port))


def test_threads_follow_the_cpu_limit(installed):
    assert "on 3 threads" in installed.pods["decoder"].log.read_text()


@pytest.mark.parametrize("tier", TIERS)
def test_the_service_monitor_finds_the_metric_that_the_autoscaler_names(installed, tier):
    release = installed.kubelet.release
    [endpoint] = release.spec("ServiceMonitor", tier)["endpoints"]
    [port] = (p for p in release.spec("Service", tier)["ports"] if p["name"] == endpoint["port"])
    url = installed.pods[tier].url(endpoint.get("scheme", "http"), port["targetPort"])
    trust, extensions = ssl.create_default_context(), {}
    if tls := endpoint.get("tlsConfig"):
        trust.load_verify_locations(installed.secret(**tls["ca"]["secret"]))
        extensions["sni_hostname"] = tls["serverName"]
    with httpx.Client(verify=trust, trust_env=False, timeout=PATIENCE_S) as http:
        scraped = http.get(url + endpoint["path"], extensions=extensions).raise_for_status()

    [metric] = release.spec("HorizontalPodAutoscaler", tier)["metrics"]
    assert metric["pods"]["metric"]["name"] in names_exported(scraped.text)


def test_the_jobs_shards_caption_each_row_once_though_one_is_started_again(installed, videos):
    outputs = [videos / f"captions.{index}-of-2.jsonl" for index in range(2)]
    for index in range(2):
        status, log = installed.run_shard(index)
        assert status == 0, log
    first, second, *_ = outputs[0].read_text().splitlines(keepends=True)
    outputs[0].write_text(first + second[:20])  # As a kill would leave it.

    assert installed.run_shard(0)[0] == 0
    assert outputs[0].read_text().startswith(first)
    lines = [json.loads(line) for file in outputs for line in file.read_text().splitlines()]
    assert sorted(line["path"] for line in lines) == [f"{number}.mp4" for number in range(8)]
    recorded = json.loads((videos / "captions.0-of-2.job.json").read_text())
    assert recorded["settings"]["prompt"] == PROMPT


def test_the_job_gives_up_on_just_the_ends_that_another_run_would_repeat(installed, videos):
    def is_final(**values):
        release = Release(*VALUES, {"batch": {"shards": 1}}, values)
        status, log = installed.run_shard(0, release)
        assert status != 0, log
        rules = release.spec("Job", "batch")["podFailurePolicy"]["rules"]
        return any(
            status in r["onExitCodes"]["values"] for r in rules if r["action"] == "FailIndex"
        )

    nobody = f"grpcs://{installed.kubelet.addresses['batch']}:50051"
    assert not is_final(batch={"flags": {"server": nobody, "outage-timeout": 0.1}})
    assert is_final(secrets={"batchApiKey": "wrong-key"})
    (videos / "3.mp4").write_bytes(b"not a video")
    assert is_final()
    assert len((videos / "captions.0-of-1.jsonl").read_text().splitlines()) == 7
