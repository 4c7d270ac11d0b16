"""/metrics shows the series of the replicas in --tier-metrics."""

import asyncio
import socket

import prometheus_client as prometheus
import pytest

from tandem_core.runtime.addresses import format_address
from tandem_gateway.telemetry import tier_metrics
from tests.support.tiers.cluster import PATIENCE_S


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_a_replica_is_scraped_directly_even_if_a_proxy_is_set(host, monkeypatch):
    registry = prometheus.CollectorRegistry()
    prometheus.Gauge("queued", "A gauge.", registry=registry).set(3)
    try:
        server, _ = prometheus.start_http_server(0, host, registry)
    except OSError:
        pytest.skip(f"This machine cannot listen on {host}.")
    address = format_address(host, server.server_port)
    with server, socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))  # It does not listen, so it refuses connections.
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setattr(tier_metrics, "_SCRAPE_TIMEOUT_S", PATIENCE_S)
        text = asyncio.run(tier_metrics.Scraper(address).text([])).decode()
        server.shutdown()

    assert f'queued{{replica="{address}"}} 3.0' in text
