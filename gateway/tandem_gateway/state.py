"""The state that outlives a request: in one process, or shared by --api-server-count processes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from pathlib import Path

from prometheus_client.core import Metric

from tandem_core.contract import GB
from tandem_core.errors import TandemError, Unavailable
from tandem_core.runtime.scratch import scratch_folder
from tandem_core.runtime.tasks import exit_if_failed
from tandem_gateway.admission import Ledger
from tandem_gateway.dispatch.crash_isolation import Quarantine
from tandem_gateway.media.files import FileStore
from tandem_gateway.multiprocess.database import Database
from tandem_gateway.multiprocess.files import SharedFileStore
from tandem_gateway.multiprocess.limits import SharedLedger, SharedQuarantine
from tandem_gateway.multiprocess.metrics import SharedMetrics
from tandem_gateway.multiprocess.placement import Placement
from tandem_gateway.settings import Settings
from tandem_gateway.telemetry import metrics

_UPKEEP_EVERY_S = 1.0
_POLL_S = 0.02


class State:
    """The state of a gateway that has a single process."""

    def __init__(self, settings: Settings, folder: Path, labels: int) -> None:
        self.started_at = time.time()
        self.ledger = Ledger()
        self.quarantine = Quarantine()
        self.files = FileStore(folder, int(settings.files_gb * GB), settings.files_ttl, labels)

    async def collect_metrics(self) -> Iterable[Metric]:
        return metrics.ALL.registry.collect()

    async def wait_for_other_processes(self) -> None:
        """Call this just before the ports open."""

    def check_other_processes(self) -> None:
        """Raises Unavailable until every process has found an encoder and a decoder."""

    @asynccontextmanager
    async def running(self, describe: Callable[[], object]) -> AsyncIterator[None]:
        """Enter this once the ports are open. `describe` raises while a tier is missing."""
        yield


class SharedState(State):
    def __init__(self, settings: Settings, placement: Placement, labels: int) -> None:
        self._count = len(placement.metrics_ports)
        self._database = database = Database(placement.database, placement.index)
        self._metrics = SharedMetrics(database, metrics.ALL.registry, placement.metrics_ports)
        self.started_at = placement.started_at
        self.ledger = SharedLedger(database)
        self.quarantine = SharedQuarantine(database)
        self.files: SharedFileStore = SharedFileStore(
            database,
            Path(placement.files_folder),
            int(settings.files_gb * GB),
            settings.files_ttl,
            labels,
        )

    async def collect_metrics(self) -> Iterable[Metric]:
        return await self._metrics.collect()

    async def wait_for_other_processes(self) -> None:
        """Otherwise the clients that are waiting would all connect to the first process."""
        # A restarted process does not wait, because all rows exist already.
        self._database.run("INSERT OR IGNORE INTO processes VALUES (?, 0)", self._database.process)
        while self._database.value("SELECT count(*) FROM processes") < self._count:
            await asyncio.sleep(_POLL_S)

    def check_other_processes(self) -> None:
        """Otherwise a client that has waited for /ready could get 503 from another process."""
        if self._database.value("SELECT sum(has_been_ready) FROM processes") < self._count:
            raise Unavailable(
                "Some of the gateway's processes have not yet found the other tiers.",
                retry_after_s=1,
            )

    @asynccontextmanager
    async def running(self, describe: Callable[[], object]) -> AsyncIterator[None]:
        self._metrics.save()
        # The parent process takes this port's opening as the sign that this process serves.
        with closing(await self._metrics.listen()):
            tasks = [asyncio.create_task(c) for c in (self._keep_up(), self._note_ready(describe))]
            for task in tasks:
                task.add_done_callback(exit_if_failed)
            try:
                yield
            finally:
                for task in tasks:
                    task.cancel()
                self._metrics.save()

    async def _note_ready(self, describe: Callable[[], object]) -> None:
        while True:
            with suppress(TandemError):
                describe()
                break
            await asyncio.sleep(_POLL_S)
        self._database.run("REPLACE INTO processes VALUES (?, 1)", self._database.process)

    async def _keep_up(self) -> None:
        while True:
            self.files.remove_expired()
            self._metrics.save()  # If this process is killed, only its latest counts are lost.
            await asyncio.sleep(_UPKEEP_EVERY_S)


@contextmanager
def open_state(settings: Settings, placement: Placement | None, labels: int) -> Iterator[State]:
    """`labels` is the number of labels that the API keys have."""
    if placement:
        yield SharedState(settings, placement, labels)
        return
    with scratch_folder(settings.spool_dir) as folder:
        yield State(settings, folder, labels)
