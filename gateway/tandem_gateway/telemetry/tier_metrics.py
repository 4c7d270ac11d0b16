"""The gateway's /metrics, with those of the tiers that it was told to show beside its own."""

import asyncio
from collections.abc import Iterable
from contextlib import closing

import prometheus_client as prometheus
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families

from tandem_core.runtime.addresses import host_and_port
from tandem_gateway.telemetry import metrics

_PATIENCE_S = 2.0


class Scraper:
    def __init__(self, addresses: str | None) -> None:
        self._ports = {
            each: host_and_port(each.strip(), "--tier-metrics")
            for each in (addresses or "").split(",")
            if each
        }

    async def text(self) -> bytes:
        scraped = await asyncio.gather(*(_scrape(*each) for each in self._ports.values()))
        families = {family.name: family for family in metrics.ALL.registry.collect()}
        for address, theirs in zip(self._ports, scraped, strict=True):
            for family in theirs:
                blank = Metric(family.name, family.documentation, family.type)
                families.setdefault(family.name, blank).samples += [
                    sample._replace(labels=sample.labels | {"replica": address})
                    for sample in family.samples
                ]
        return prometheus.generate_latest(_Collected(families.values()))


class _Collected:
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


async def _scrape(host: str, port: int) -> list[Metric]:
    """A tier that is dead or frozen has no series, as if Prometheus had asked it."""
    try:
        async with asyncio.timeout(_PATIENCE_S):
            reader, writer = await asyncio.open_connection(host, port)
            with closing(writer):
                writer.write(b"GET /metrics HTTP/1.0\r\n\r\n")
                body = (await reader.read()).partition(b"\r\n\r\n")[2]
        return list(text_string_to_metric_families(body.decode()))
    except (OSError, ValueError):
        return []
