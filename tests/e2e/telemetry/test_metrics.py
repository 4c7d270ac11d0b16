"""What the tiers export, and the dashboard and rules that read it."""

import json
import re
from pathlib import Path

import httpx
import pytest
import yaml

from tests import ROOT
from tests.support.messages import clip, image, scene, user, video
from tests.support.metrics import (
    metrics_text,
    names_exported,
    names_queried,
    promtool,
    samples_in,
    value_of,
)
from tests.support.tiers.cluster import PATIENCE_S, eventually

RULES, DASHBOARD = (ROOT / "helm/tandem/files" / name for name in ("alerts.yaml", "dashboard.json"))


def dashboard_queries():
    panels = json.loads(DASHBOARD.read_text())["panels"]
    return [target["expr"] for panel in panels for target in panel.get("targets", ())]


def rule_queries():
    return [rule["expr"] for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]]


@pytest.fixture
def exported(traced, caller):
    caller.post(traced, user("Hi"))
    caller.line(traced)
    return [metrics_text(tier) for tier in traced.tiers]


def test_counts_agree_with_what_was_asked(traced, caller, salt):
    gateway, encoder, decoder = traced.tiers
    watched = {
        "ok": (gateway, "requests_total", {"outcome": "ok"}),
        "first tokens": (gateway, "first_token_seconds_count", {}),
        "gaps": (gateway, "between_tokens_seconds_count", {}),
        "towers": (gateway, "stage_seconds_count", {"stage": "tower"}),
        "prompt": (gateway, "tokens_total", {"kind": "prompt"}),
        "encoded": (encoder, "embeddings_total", {"source": "tower"}),
        "generated": (decoder, "generated_tokens_total", {}),
        "cached": (decoder, "prompt_tokens_total", {"source": "cache"}),
        "computed": (decoder, "prompt_tokens_total", {"source": "computed"}),
        "encoder progress": (encoder, "progress_total", {}),
        "encoder busy": (encoder, "busy_seconds_total", {"stage": "tower"}),
        "decoder progress": (decoder, "progress_total", {}),
        "decoder busy": (decoder, "busy_seconds_total", {}),
    }

    def read():
        eventually(lambda: value_of(gateway, "tandem_gateway_open_requests") == 0)
        return {
            key: value_of(tier, f"tandem_{tier.name}_{name}", **labels)
            for key, (tier, name, labels) in watched.items()
        }

    before, question = read(), user(video(clip(seed=920), num_frames=4), "What happens? " * 9)
    first, second = (traced.ask(question, cache_salt=salt, max_tokens=n) for n in (2, 1))
    risen = {key: value - before[key] for key, value in read().items()}

    prompt = 2 * first["usage"]["prompt_tokens"]
    assert {
        "ok": 2,
        "first tokens": 2,
        "towers": 2,
        "prompt": prompt,
        "encoded": 4,
        "generated": 3,
        "gaps": 1,
        "cached": second.cached_tokens,
        "computed": prompt - second.cached_tokens,
    }.items() <= risen.items()
    assert all(risen.values()), risen


@pytest.mark.slow
def test_a_contract_violation_is_counted(meddled):
    (server, meddler), name = meddled, "tandem_gateway_requests_total"
    before = value_of(server.tiers[0], name, outcome="contract_violation")
    meddler.on_fetch = lambda replies: (each for each in replies if not each.HasField("data"))
    server.refusal(user(image(scene(921))), status=500)

    eventually(lambda: value_of(server.tiers[0], name, outcome="contract_violation") == before + 1)


def test_every_metric_and_label_that_is_queried_is_exported(exported):
    queries, samples = (
        "\n".join(dashboard_queries() + rule_queries()),
        samples_in("".join(exported)),
    )
    names = names_queried(DASHBOARD.read_text() + RULES.read_text())
    assert len(names) > 20 and names <= names_exported("".join(exported))

    wanted = {
        (name, label, value)
        for name, selector in re.findall(r"(tandem_\w+)\{(.*?)\}", queries)
        for label, values in re.findall(r'(\w+)=~?"(.*?)"', selector)
        for value in values.split("|")
        if label != "namespace"
    }
    assert len(wanted) > 15
    assert wanted <= {(each.name, *label) for each in samples for label in each.labels.items()}


def test_the_docs_list_exactly_the_metrics_that_are_exported(exported):
    page = (ROOT / "docs/observability.md").read_text()
    for tier, text in zip(("gateway", "encoder", "decoder"), exported, strict=True):
        table = page.split(f"| `tandem_{tier}_` |")[1].split("\n\n")[0]
        cells = " ".join(row.split("|")[1] for row in table.splitlines()[2:])
        assert set(re.findall(r"`(\w+)", cells)) == set(
            re.findall(rf"TYPE tandem_{tier}_(\w+)", text)
        )


def test_promtool_accepts_each_tiers_metrics(exported):
    for text in exported:
        promtool("check", "metrics", text=text)


def test_promtool_accepts_the_rules_and_the_dashboards_queries(tmp_path):
    queries = [query.replace("$__rate_interval", "1m") for query in dashboard_queries()]
    rules = [{"record": f"panel:q{at}", "expr": query} for at, query in enumerate(queries)]
    (panels := tmp_path / "panels.json").write_text(
        json.dumps({"groups": [{"name": "panels", "rules": rules}]})
    )
    promtool("check", "rules", RULES, panels)


def test_each_alert_fires_when_it_should_and_only_then():
    cases = Path(__file__).with_name("alert_cases.yaml")
    assert set(re.findall(r"alert: (\w+)", RULES.read_text())) == set(
        re.findall(r'alertname="(\w+)"', cases.read_text())
    )
    promtool("test", "rules", cases)


def test_the_metrics_port_has_three_routes(traced):
    url = f"http://127.0.0.1:{traced.tiers[2].flags['metrics_port']}"
    with httpx.Client(base_url=url, timeout=PATIENCE_S, trust_env=False) as http:
        answers = [http.get(path) for path in ("/health", "/ready?full", "/other")]

    assert [each.status_code for each in answers] == [200, 200, 404]
    assert "/metrics" in answers[-1].text
