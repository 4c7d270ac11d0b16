"""Tensor parallelism: starts the ranks, or joins those of torchrun, and loads the model on each.

Rank 0 serves requests and sends each step to the other ranks, its followers.
"""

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
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from typing import NoReturn, Self

from tandem_compute.distributed import RankGroup
from tandem_compute.ranks import Ranks
from tandem_core.errors import StartupError
from tandem_decoder.model.transformer import Transformer
from tandem_decoder.settings import Settings
from tandem_decoder.worker import runner
from tandem_decoder.worker.loading import Loader

_PR_SET_PDEATHSIG = 1

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class RankPlacement:
    """This process's rank, and how it finds the other ranks."""

    ranks: Ranks
    local: Ranks  # Among the ranks on this machine.
    init_method: str = ""  # For torch.distributed. Empty if rank 0 must start the others.

    @classmethod
    def of(cls, settings: Settings) -> Self:
        asked = settings.tensor_parallel_size
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            return cls(Ranks(0, asked or 1), Ranks(0, asked or 1))
        ranks = Ranks(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
        local = Ranks(int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]))
        if asked not in (None, ranks.size):
            raise StartupError(
                f"--tensor-parallel-size is {asked}, but torchrun started {ranks.size} ranks."
            )
        return cls(ranks, local, "env://")


@contextmanager
def lead(
    settings: Settings, place: RankPlacement, loader: Loader
) -> Iterator[tuple[Transformer, int]]:
    """Runs on rank 0. Yields its model and the number of KV cache blocks."""
    if place.ranks.size == 1:
        yield loader.load(place.ranks)
        return
    group = RankGroup(loader.device, settings.replica_timeout, settings.deterministic)
    with ExitStack() as stack:
        if not place.init_method:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="tandem-ranks-"))
            place = replace(place, init_method=f"file://{folder}/store")
            # Followers get the folder, because the name could resolve to another revision later.
            found = replace(settings, **loader.weights.checkpoint.as_settings())
            stack.enter_context(_followers(found, place, group))
        ranks = stack.enter_context(group.connected(place.ranks, place.init_method))
        yield loader.load(ranks)
        ranks.broadcast(b"")  # Tells the followers to stop.


def follow(settings: Settings, place: RankPlacement) -> NoReturn:
    """The main function of every rank except rank 0."""
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)  # Rank 0 drains, and then stops the followers.
    logging.disable(logging.INFO)  # These lines would repeat those of rank 0.
    try:
        loader = Loader(settings, place.ranks, place.local)
        group = RankGroup(loader.device, settings.replica_timeout, settings.deterministic)
        with group.connected(place.ranks, place.init_method) as ranks:
            model, _ = loader.load(ranks)
            gc.enable()  # The command line disables garbage collection to start faster.
            runner.follow(model)
            os._exit(0)
    except Exception as error:
        cause = str(error) if isinstance(error, StartupError) else repr(error)
        log.critical("Rank %d stops: %s", place.ranks.rank, cause)
        os._exit(1)


@contextmanager
def _followers(settings: Settings, place: RankPlacement, group: RankGroup) -> Iterator[None]:
    def watch(rank: int, process: subprocess.Popen[bytes]) -> None:
        status = process.wait()
        cause = f"signal {-status}" if status < 0 else f"status {status}"
        group.exit_on_lost_rank(f"Rank {rank} ended with {cause}")

    if sys.platform == "linux":  # Ranks on one machine do not need to listen on the network.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    with ExitStack() as stack:
        for rank in range(1, place.ranks.size):
            arguments = json.dumps([asdict(settings), rank, place.init_method, os.getpid()])
            command = [sys.executable, "-P", "-m", __name__, arguments]
            process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.DEVNULL))
            stack.callback(process.kill)
            threading.Thread(target=watch, args=(rank, process), daemon=True).start()
        stack.callback(group.is_stopping.set)
        yield


def _follow_parent(arguments: str) -> None:
    flags, rank, init_method, parent = json.loads(arguments)
    # Even a frozen rank must release its GPU when rank 0 exits. Only Linux has prctl.
    with suppress(AttributeError):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    logging.basicConfig(format="%(asctime)s decoder: %(message)s", datefmt="%H:%M:%S")
    settings = Settings(**flags)
    ranks = Ranks(rank, settings.tensor_parallel_size or 1)
    follow(settings, RankPlacement(ranks, ranks, init_method))


if __name__ == "__main__":
    _follow_parent(sys.argv[1])
