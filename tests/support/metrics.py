"""Reading what a tier exports, and what a query asks for."""

import re

import httpx
from prometheus_client.parser import text_string_to_metric_families


def metrics_text(tier):
    port = tier.flags["port" if tier.name == "gateway" else "metrics_port"]
    response = httpx.get(f"http://127.0.0.1:{port}/metrics", timeout=60, trust_env=False)
    return response.raise_for_status().text


def samples_in(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def names_exported(text):
    return {sample.name for sample in samples_in(text)}


def names_queried(text):
    """In PromQL, or in a file that holds some."""
    return set(re.findall(r"\b(?:tandem_(?:gateway|encoder|decoder)|process)_[a-z_]+", text))


def value_of(tier, /, name, **labels):
    """Summed over the series that have these labels, of which there must be one."""
    found = [
        sample.value
        for sample in samples_in(metrics_text(tier))
        if sample.name == name and labels.items() <= sample.labels.items()
    ]
    assert found, f"the {tier.name} exports no {name} with {labels}"
    return sum(found)
