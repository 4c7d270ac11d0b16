"""The totals of the metrics of a gateway's processes.

Each process counts in its own memory, and saves its values in the database. prometheus_client's
multiprocess mode would add a cost to every update, and cannot export gauges that are computed on
request.
"""

import asyncio
import json
from collections.abc import Iterable

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from tandem_core.runtime.addresses import LOOPBACK
from tandem_gateway.multiprocess.database import Database

_SAVE_TIMEOUT_S = 2.0
# A sum makes no sense for these gauges, so the lowest value is reported.
_NOT_SUMMED = ("tandem_gateway_replicas", "process_start_time_seconds")


class SharedMetrics:
    def __init__(self, database: Database, own: Collector, ports: list[int]) -> None:
        self._database = database
        self._own = own
        self._ports = ports
        # The counts continue from those of the process that this one replaces.
        saved = database.value("SELECT families FROM metrics WHERE process = ?", database.process)
        self._inherited = _without_gauges(_from_json(saved or "[]"))

    def save(self) -> None:
        families = _to_json(_totals([*self._own.collect(), *self._inherited]))
        self._database.run("REPLACE INTO metrics VALUES (?, ?)", self._database.process, families)

    async def listen(self) -> asyncio.Server:
        """A connection to this process's port makes it save. It then closes the connection."""

        def save_and_close(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            try:
                self.save()
            finally:
                writer.close()

        port = self._ports[self._database.process]
        return await asyncio.start_server(save_and_close, LOOPBACK, port)

    async def collect(self) -> Iterable[Metric]:
        """Reads only saved values, so that no later scrape of any process can show lower counts."""
        are_alive = await asyncio.gather(*map(self._ask_to_save, range(len(self._ports))))
        families = []
        for process, saved in self._database.run("SELECT * FROM metrics ORDER BY process"):
            own = _from_json(saved)
            families += own if are_alive[process] else _without_gauges(own)
        return _totals(families)

    async def _ask_to_save(self, process: int) -> bool:
        """Returns whether the process is alive. A frozen one is, and its last values are used."""
        if process == self._database.process:
            self.save()
            return True
        try:
            async with asyncio.timeout(_SAVE_TIMEOUT_S):
                reader, writer = await asyncio.open_connection(LOOPBACK, self._ports[process])
                try:
                    await reader.read()
                finally:
                    writer.close()
        except OSError as error:
            return not isinstance(error, ConnectionError)
        return True


def _totals(families: Iterable[Metric]) -> list[Metric]:
    totals: dict[str, Metric] = {}
    values: dict[tuple[str, str, tuple[tuple[str, str], ...]], list[float]] = {}
    for family in families:
        totals.setdefault(family.name, Metric(family.name, family.documentation, family.type))
        for sample in family.samples:
            series = family.name, sample.name, tuple(sample.labels.items())
            values.setdefault(series, []).append(sample.value)
    for (family_name, name, labels), parts in values.items():
        total = min(parts) if family_name in _NOT_SUMMED else sum(parts)
        totals[family_name].add_sample(name, dict(labels), total)
    return list(totals.values())


def _without_gauges(families: list[Metric]) -> list[Metric]:
    return [family for family in families if family.type != "gauge"]


def _to_json(families: list[Metric]) -> str:
    return json.dumps(
        [(f.name, f.documentation, f.type, [sample[:3] for sample in f.samples]) for f in families]
    )


def _from_json(text: str) -> list[Metric]:
    families = []
    for name, documentation, kind, samples in json.loads(text):
        families.append(Metric(name, documentation, kind))
        for sample in samples:
            families[-1].add_sample(*sample)
    return families
