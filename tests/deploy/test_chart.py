"""Checks what the chart renders against what Tandem's commands accept and need."""

import json

import pytest
import yaml

import tandem_core
from tandem.flags import SERVING
from tests.deploy.chart import (
    CHART,
    EVERYTHING,
    EXAMPLES,
    TIERS,
    Release,
    expanded,
    helm,
    selects,
    shipped,
)

BATCH = EXAMPLES["batch"]
AWKWARD = '-$(HOME) $$ $ `id` "{{ .Release.Name }}" <no value> \\n\n# a: b\t\x7f\x85 猫 🐈 '


@pytest.fixture(autouse=True)
def _in_an_indexed_job(monkeypatch):
    monkeypatch.setenv("JOB_COMPLETION_INDEX", "0")


@pytest.fixture(scope="module")
def full():
    return Release(*EVERYTHING)


@pytest.mark.parametrize("example", EXAMPLES)
def test_helm_lints_each_example_and_tandem_takes_its_flags(example):
    linted = helm("lint", "--strict", CHART, values=[EXAMPLES[example]])
    assert linted.returncode == 0, linted.stdout

    release = Release(EXAMPLES[example])
    assert len({release.settings(tier)["model"] for tier in TIERS}) == 1
    assert release.settings("encoder")["dtype"] == release.settings("decoder")["dtype"]
    assert release.settings("gateway")["encoder"] == release.settings("decoder")["encoder"]


def test_the_chart_runs_this_version_of_tandem():
    version = yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"]
    assert version == tandem_core.__version__


def test_each_tier_gets_its_gpus_and_is_told_of_them():
    release = Release({"encoder": {"gpus": 2, "gpuResource": "a.b/slice"}, "decoder": {"gpus": 4}})

    assert release.container("encoder")["resources"]["limits"] == {"a.b/slice": 2}
    assert release.settings("encoder")["device"] == "cuda:0,cuda:1"
    assert release.container("decoder")["resources"]["limits"] == {"nvidia.com/gpu": 4}
    assert release.settings("decoder")["device"] == "cuda:0,cuda:1,cuda:2,cuda:3"
    assert release.settings("decoder")["tensor_parallel_size"] == 4
    assert {"name": "shm", "mountPath": "/dev/shm"} in release.container("decoder")["volumeMounts"]
    assert "limits" not in release.container("gateway")["resources"]


def test_a_tier_without_gpus_keeps_off_those_of_its_node():
    release = Release({"decoder": {"gpus": 1}})
    assert release.settings("encoder")["device"] == "cpu"
    assert release.settings("decoder")["device"] == "cuda:0"


def test_quantization_goes_to_both_tiers_that_compute():
    release = Release({"quantization": "int8"})
    assert {release.settings(tier)["quantization"] for tier in ("encoder", "decoder")} == {"int8"}


def test_every_tier_gets_the_revision_the_adapter_and_the_template():
    template = "{{ messages }}\n$(HOME)"
    release = Release({"revision": "v2", "adapter": "org/tuned", "chatTemplate": template})
    wanted = {"revision": "v2", "adapter": "org/tuned", "chat_template": template}
    for tier in ("gateway", "encoder", "decoder"):
        assert wanted.items() <= release.settings(tier).items()


def test_any_flag_reaches_its_command_with_its_value():
    kwargs = {"video": {"num_frames": 4}}
    release = Release(
        {
            "gateway": {
                "flags": {
                    "media-io-kwargs": kwargs,
                    "allowed-media-domains": ["a.example", "b.example"],
                    "host": "::",
                }
            },
            "encoder": {"flags": {"max-media-pixels": 100_000_000, "deterministic": False}},
            "decoder": {"flags": {"kv-cache-gb": 0.5, "deterministic": True}},
        }
    )
    assert release.settings("gateway")["media_io_kwargs"] == kwargs
    assert release.settings("gateway")["host"] == "::"
    assert "--allowed-media-domains=a.example,b.example" in release.container("gateway")["args"]
    assert release.settings("encoder")["max_media_pixels"] == 100_000_000
    assert "deterministic" not in release.settings("encoder")
    assert release.settings("decoder")["kv_cache_gb"] == 0.5
    assert release.settings("decoder")["deterministic"] is True


def test_users_text_stays_text():
    job = {"input": AWKWARD, "flags": {"prompt": AWKWARD, "prompt-column": ""}}
    release = Release(BATCH, {"model": AWKWARD, "batch": job, "env": {"NOTE": AWKWARD}})

    assert release.settings("gateway")["model"] == AWKWARD
    settings = release.settings("batch")
    assert (settings["source"], settings["prompt"]) == ((AWKWARD,), [AWKWARD])
    assert settings["prompt_column"] == ""
    [note] = (each for each in release.container("batch")["env"] if each["name"] == "NOTE")
    assert expanded(note["value"]) == AWKWARD


def test_a_tiers_variable_replaces_the_shared_one_and_the_charts():
    from_pod = {"fieldRef": {"fieldPath": "metadata.name"}}
    shared = {"A": 1_000_000, "B": True, "HOME": "/home"}
    release = Release({"env": shared, "encoder": {"env": {"A": from_pod, "TANDEM_THREADS": 3}}})

    def env(tier, name):
        [only] = (each for each in release.container(tier)["env"] if each["name"] == name)
        return only.get("value") or only["valueFrom"]

    assert [env("decoder", name) for name in shared] == ["1000000", "true", "/home"]
    assert (env("encoder", "A"), env("encoder", "TANDEM_THREADS")) == (from_pod, "3")


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"encoders": {"replicas": 2}}, "encoders"),
        ({"decoder": {"replica": 2}}, "replica"),
        ({"gateway": {"gpus": 1}}, "gpus"),
        ({"quantization": "int8", "decoder": {"gpus": 1}}, "is for CPUs, and decoder.gpus is 1"),
        ({"dtype": "auto"}, "dtype"),
        ({"decoder": {"maxUnavailable": 0}}, "maxUnavailable"),
        ({"decoder": {"maxUnavailable": "0%"}}, "maxUnavailable"),
        ({"decoder": {"flags": {"--threads": 2}}}, "--threads"),
        ({"decoder": {"flags": {"tensor-parallel-size": 2}}}, "use decoder.gpus"),
        ({"encoder": {"flags": {"dtype": "float32"}}}, "use dtype"),
        ({"gateway": {"flags": {"api-key": "k"}}}, "use secrets.apiKeys"),
        ({"encoder": {"flags": {"spool-gb": 100}}}, "raise encoder.scratchGb"),
        ({"encoder": {"autoscaling": {"enabled": True, "minReplicas": 5}}}, "maxReplicas"),
        ({"ingress": {"enabled": True}}, "ingress.host"),
        ({"batch": {"input": ""}}, "batch.input"),
        ({"batch": {"output": "captions.jsonl"}}, "output"),
        ({"batch": {"output": "/tmp/captions.jsonl"}}, "lost with its pod"),
        ({"batch": {"dataClaim": ""}}, "batch.dataClaim"),
        ({"secrets": {"batchApiKey": ""}}, "secrets.batchApiKey"),
    ],
    ids=str,
)
def test_bad_values_are_refused_by_name(values, words):
    refused = helm("template", "vlm", CHART, values=[BATCH, values])
    assert refused.returncode != 0
    assert words in refused.stderr


@pytest.mark.parametrize(("tier", "flag"), [("gateway", "files_gb"), ("encoder", "spool_gb")])
def test_tmp_must_hold_what_a_tier_keeps_there_by_default(tier, flag):
    kept_gb = next(each.default for each in SERVING if each.key == flag)
    refused = helm("template", "vlm", CHART, values=[{tier: {"scratchGb": kept_gb}}])
    assert f"raise {tier}.scratchGb above {kept_gb}." in refused.stderr


def test_a_client_stays_with_the_gateway_that_has_its_files(full):
    assert full.spec("Service", "gateway")["sessionAffinity"] == "ClientIP"


def test_a_model_claim_can_be_attached_read_only(full):
    shared = Release({"modelClaim": "models", "modelClaimReadOnly": True})
    for release, is_read_only in ((full, False), (shared, True)):
        volumes = {each["name"]: each for each in release.template("decoder")["spec"]["volumes"]}
        assert volumes["models"]["persistentVolumeClaim"]["readOnly"] is is_read_only


def test_an_upgrade_leaves_replicas_to_an_autoscaler():
    release = Release({"encoder": {"autoscaling": {"enabled": True}}, "decoder": {"replicas": 3}})

    assert "replicas" not in release.spec("Deployment", "encoder")
    assert release.spec("Deployment", "decoder")["replicas"] == 3
    [autoscaler] = release.all("HorizontalPodAutoscaler").values()
    scaled = release.all("Deployment")["encoder"]["metadata"]["name"]
    assert autoscaler["spec"]["scaleTargetRef"]["name"] == scaled


@pytest.mark.parametrize("tier", TIERS)
def test_kubernetes_waits_longer_than_a_tier_does(tier):
    slow_watchdog = {"flags": {"watchdog-timeout": 333}}
    release = Release({"drainSeconds": 600, "startupSeconds": 7201, tier: slow_watchdog})
    container = release.container(tier)

    def seconds_to_fail(probe):
        return container[probe]["periodSeconds"] * (container[probe]["failureThreshold"] - 1)

    sleep = container["lifecycle"]["preStop"]["sleep"]["seconds"] if tier == "gateway" else 0
    grace = release.template(tier)["spec"]["terminationGracePeriodSeconds"]
    assert grace > sleep + release.settings(tier)["drain_timeout"] == sleep + 600
    assert seconds_to_fail("livenessProbe") > 333
    deadline = release.spec("Deployment", tier)["progressDeadlineSeconds"]
    assert deadline > seconds_to_fail("startupProbe") >= 7200


def test_an_encoder_that_drains_can_still_be_found(full):
    service = full.spec("Service", "encoder")
    assert (service["clusterIP"], service["publishNotReadyAddresses"]) == ("None", True)


def test_network_policies_allow_the_calls_that_tandem_makes_and_no_others():
    release = Release(BATCH, {"networkPolicy": {"clients": [{"ipBlock": {"cidr": "10.1.0.0/16"}}]}})
    parts = (*TIERS, "batch")

    def allowed(direction, side):
        return {
            (part, peer, port["port"]) if side == "to" else (peer, part, port["port"])
            for part in parts
            for rule in release.spec("NetworkPolicy", part).get(direction, [])
            for port in rule["ports"]
            if port["port"] != 53
            for named in rule[side]
            for peer in parts
            if "podSelector" in named
            and selects(named["podSelector"]["matchLabels"], release.template(peer))
        }

    def call(caller, flag, callee):
        return caller, callee, int(release.settings(caller)[flag].rpartition(":")[2])

    calls = {
        call("batch", "server", "gateway"),
        call("gateway", "encoder", "encoder"),
        call("gateway", "decoder", "decoder"),
        call("decoder", "encoder", "encoder"),
    }
    assert allowed("egress", "to") == allowed("ingress", "from") == calls
    for part in parts:
        policy = release.spec("NetworkPolicy", part)
        assert selects(policy["podSelector"]["matchLabels"], release.template(part))
        assert policy["policyTypes"] == ["Ingress", "Egress"]


def test_a_pod_is_given_only_the_secrets_that_it_needs(full):
    secrets = yaml.safe_load(BATCH.read_text())["secrets"] | {"hubToken": "hub-token"}

    def given(part):
        return {use for use, name in secrets.items() if name in json.dumps(full.template(part))}

    assert given("gateway") == {"apiKeys", "gatewayTls", "tierTls", "hubToken"}
    assert given("encoder") == given("decoder") == {"tierTls", "hubToken"}
    assert given("batch") == {"batchApiKey", "gatewayTls"}
    [secret] = (v["secret"] for v in full.template("batch")["spec"]["volumes"] if "secret" in v)
    assert [item["key"] for item in secret["items"]] == ["ca.crt"]


def test_the_ingress_has_the_api_and_the_page_but_not_the_metrics(full):
    [rule] = full.spec("Ingress", "gateway")["rules"]

    def is_served(path):
        return any(
            path == each["path"]
            or (each["pathType"] == "Prefix" and path.startswith(each["path"].rstrip("/") + "/"))
            for each in rule["http"]["paths"]
        )

    assert all(map(is_served, ["/", "/page/app.js", "/ready", "/tokenize", "/v1/files/a"]))
    assert not is_served("/metrics")


def test_the_rules_and_the_dashboard_arrive_unchanged(full):
    assert full.spec("PrometheusRule", "alerts") == shipped("alerts.yaml")
    [dashboard] = full.all("ConfigMap")["dashboard"]["data"].values()
    assert json.loads(dashboard) == shipped("dashboard.json")


def test_each_question_in_a_list_is_a_flag_of_its_own():
    questions = ["place=Where is it, roughly?", f"odd={AWKWARD}"]
    release = Release(BATCH, {"batch": {"flags": {"ask": questions, "alert": questions}}})
    settings = release.settings("batch")
    assert settings["ask"] == settings["alert"] == questions


def test_only_the_job_may_reach_its_store():
    rule = {"to": [{"ipBlock": {"cidr": "10.2.0.0/16"}}], "ports": [{"port": 9000}]}
    release = Release(BATCH, {"networkPolicy": {"batchEgress": [rule]}})
    rules = {part: release.spec("NetworkPolicy", part)["egress"] for part in (*TIERS, "batch")}
    assert [part for part in rules if rule in rules[part]] == ["batch"]
