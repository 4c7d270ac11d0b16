"""The text of /metrics: the gateway's metrics, and those of the replicas in --tier-metrics."""

import asyncio
import ssl
from collections.abc import Iterable
from dataclasses import dataclass

import httpx
import prometheus_client as prometheus
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families

from tandem_core.runtime.addresses import format_address, host_and_port

_SCRAPE_TIMEOUT_S = 2.0


class Scraper:
    def __init__(self, addresses: str | None) -> None:
        self._urls = {}
        for address in filter(None, (addresses or "").split(",")):
            host, port = host_and_port(address.strip(), "--tier-metrics")
            self._urls[address] = f"http://{format_address(host, port)}/metrics"
        # No scrape uses TLS. Without this, httpx would load the CA certificates for each client.
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    async def text(self, own: Iterable[Metric]) -> bytes:
        async with httpx.AsyncClient(verify=self._tls, trust_env=False, timeout=None) as client:
            scraped = await asyncio.gather(*(_scrape(client, url) for url in self._urls.values()))
        merged = {family.name: family for family in own}
        for address, families in zip(self._urls, scraped, strict=True):
            for family in families:
                empty = Metric(family.name, family.documentation, family.type)
                merged.setdefault(family.name, empty).samples += [
                    sample._replace(labels=sample.labels | {"replica": address})
                    for sample in family.samples
                ]
        return prometheus.generate_latest(_Collector(merged.values()))


@dataclass(frozen=True, slots=True)
class _Collector:
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


async def _scrape(client: httpx.AsyncClient, url: str) -> list[Metric]:
    """A dead or frozen replica has no series, as when Prometheus scrapes it directly."""
    try:
        async with asyncio.timeout(_SCRAPE_TIMEOUT_S):  # httpx's own timeout is for each read.
            response = await client.get(url)
        return list(text_string_to_metric_families(response.text))
    except (TimeoutError, httpx.HTTPError, httpx.InvalidURL, ValueError):
        return []
