"""A decoder's ranks: starting them or finding them under torchrun, and loading the model on all."""

import ctypes
import gc
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from typing import NoReturn, Self

from tandem_compute import distributed
from tandem_compute.ranks import Ranks
from tandem_core.errors import StartupError
from tandem_decoder.model.transformer import Transformer
from tandem_decoder.settings import Settings
from tandem_decoder.worker import runner
from tandem_decoder.worker.loading import Loader

_PR_SET_PDEATHSIG = 1

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Place:
    ranks: Ranks
    local: Ranks  # Among the ranks on this machine.
    meeting_place: str | None = None  # None while the others are yet to be started.

    @classmethod
    def of(cls, settings: Settings) -> Self:
        asked = settings.tensor_parallel_size
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            return cls(Ranks(0, asked or 1), Ranks(0, asked or 1))
        ranks, local = (
            Ranks(int(os.environ[f"{scope}RANK"]), int(os.environ[f"{scope}WORLD_SIZE"]))
            for scope in ("", "LOCAL_")
        )
        if asked not in (None, ranks.size):
            raise StartupError(
                f"--tensor-parallel-size is {asked}, but torchrun started {ranks.size} ranks."
            )
        return cls(ranks, local, "env://")


@contextmanager
def leading(settings: Settings, place: Place, loader: Loader) -> Iterator[tuple[Transformer, int]]:
    """The first rank's model and its number of blocks, while the others follow it."""
    if place.ranks.size == 1:
        yield loader.load(place.ranks)
        return
    fate = distributed.Fate()
    with ExitStack() as stack:
        if place.meeting_place is None:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="tandem-ranks-"))
            place = replace(place, meeting_place=f"file://{folder}/store")
            # A model that is found by name could be found to be another by then.
            found = replace(settings, model=str(loader.weights.checkpoint.folder))
            stack.enter_context(_followers(found, place, fate))
        ranks = stack.enter_context(_connected(settings, place, loader, fate))
        yield loader.load(ranks)
        ranks.share(b"")


def follow(settings: Settings, place: Place) -> NoReturn:
    """The whole life of any rank but the first."""
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)  # The first rank drains, and then says when to stop.
    logging.disable(logging.INFO)  # It would repeat the first rank's lines.
    try:
        loader, fate = Loader(settings, place.ranks, place.local), distributed.Fate()
        with _connected(settings, place, loader, fate) as ranks:
            model, _ = loader.load(ranks)
            gc.enable()  # The command turned it off to start sooner.
            runner.follow(model)
            os._exit(0)
    except Exception as error:
        cause = str(error) if isinstance(error, StartupError) else repr(error)
        log.critical("Rank %d stops: %s", place.ranks.rank, cause)
        os._exit(1)


def _connected(
    settings: Settings, place: Place, loader: Loader, fate: distributed.Fate
) -> AbstractContextManager[Ranks]:
    assert place.meeting_place is not None
    return distributed.connected(
        *(place.ranks, place.meeting_place, loader.device, fate),
        silence_s=settings.replica_timeout,
        deterministic=settings.deterministic,
    )


@contextmanager
def _followers(settings: Settings, place: Place, fate: distributed.Fate) -> Iterator[None]:
    def watch(rank: int, process: subprocess.Popen[bytes]) -> None:
        status = process.wait()
        fate.lose(f"Rank {rank} ended with {'signal' if status < 0 else 'status'} {abs(status)}")

    if sys.platform == "linux":  # Ranks on one machine have no cause to listen to the network.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    with ExitStack() as stack:
        for rank in range(1, place.ranks.size):
            orders = json.dumps([asdict(settings), rank, place.meeting_place, os.getpid()])
            command = [sys.executable, "-P", "-m", __name__, orders]
            process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.DEVNULL))
            stack.callback(process.kill)
            threading.Thread(target=watch, args=(rank, process), daemon=True).start()
        stack.callback(fate.is_stopping.set)
        yield


def _follow_parent(orders: str) -> None:
    flags, rank, meeting_place, parent = json.loads(orders)
    # Even a frozen rank must let go of its GPU when the first one ends. Only Linux can see to it.
    with suppress(AttributeError):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    logging.basicConfig(format="%(asctime)s decoder: %(message)s", datefmt="%H:%M:%S")
    settings = Settings(**flags)
    ranks = Ranks(rank, settings.tensor_parallel_size or 1)
    follow(settings, Place(ranks, ranks, meeting_place))


if __name__ == "__main__":
    _follow_parent(sys.argv[1])
