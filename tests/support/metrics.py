"""Reading what a tier exports, and what a query asks for."""

import re
import subprocess

from prometheus_client.parser import text_string_to_metric_families

from tests.support.tiers.cluster import plain_get
from tests.support.tools import program


def metrics_text(tier):
    port = tier.flags["port" if tier.name == "gateway" else "metrics_port"]
    return plain_get(f"http://127.0.0.1:{port}/metrics").raise_for_status().text


def promtool(*arguments, text=None):
    command = [program("promtool"), *arguments]
    result = subprocess.run(command, input=text, text=True, capture_output=True)
    assert result.returncode == 0, result.stdout + result.stderr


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
