"""`tandem gateway --api-server-count N`: the parent of N processes that share two ports."""

import logging
import os
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from tandem import flags
from tandem.launcher.ports import reserved_ports, shared_port
from tandem.launcher.supervisor import Child, Supervisor
from tandem.process import lifecycle
from tandem_core.errors import StartupError
from tandem_core.model.checkpoint import Checkpoint
from tandem_core.runtime.addresses import LOOPBACK, format_address
from tandem_core.runtime.scratch import scratch_folder
from tandem_gateway.multiprocess import database
from tandem_gateway.multiprocess.placement import Placement

# The database is kept in memory, so that uploads that fill the disk do not stop other requests.
_MEMORY_FOLDER = "/dev/shm"

log = logging.getLogger(__name__)


def run_gateway_processes(settings: Mapping[str, Any]) -> None:
    """Signals and a closed stdin act as they do on a single process. See TierProcess."""
    if sys.platform != "linux":
        raise StartupError(
            "--api-server-count needs Linux. Other systems send all connections to one process."
        )
    lifecycle.set_up_logging("gateway", settings["log_level"])
    lifecycle.interrupt_on_termination()
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` turns it off.
    with suppress(KeyboardInterrupt):
        if settings["exit_with_stdin"]:
            lifecycle.when_stdin_closes(lambda: os.kill(os.getpid(), signal.SIGINT))
        with _launch(settings) as supervisor:
            _supervise(supervisor, settings)


@contextmanager
def _launch(settings: Mapping[str, Any]) -> Iterator[Supervisor]:
    host, count = settings["host"], settings["api_server_count"]
    with ExitStack() as stack:
        stack.enter_context(shared_port(host, settings["port"], "--port"))
        stack.enter_context(shared_port(host, settings["grpc_port"], "--grpc-port"))
        checkpoint = Checkpoint.from_settings(settings, weights=False)  # Download only once.
        own_flags = {
            **settings,
            **checkpoint.as_settings(),
            "served_model_name": settings["served_model_name"] or settings["model"],
            "exit_with_stdin": True,
            "api_key": None,  # Child passes it in a variable.
        }
        tier_flags = flags.as_arguments(flags.TIER_COMMANDS["gateway"], own_flags)
        arguments = ["gateway", str(checkpoint.folder), *tier_flags]
        ports = stack.enter_context(reserved_ports(count))
        files_folder = stack.enter_context(scratch_folder(settings["spool_dir"]))
        has_memory_folder = os.access(_MEMORY_FOLDER, os.W_OK)
        scratch = stack.enter_context(
            scratch_folder(_MEMORY_FOLDER if has_memory_folder else settings["spool_dir"])
        )
        shared = ports, str(database.create(scratch)), str(files_folder), time.time()
        children = [
            Child(
                f"gateway's process {index + 1} of {count}",
                arguments,
                (LOOPBACK, port),
                settings["api_key"],
                Placement(index, *shared).as_environment(),
            )
            for index, port in enumerate(ports)
        ]
        supervisor = Supervisor(children, scratch)
        with supervisor.running():
            yield supervisor


def _supervise(supervisor: Supervisor, settings: Mapping[str, Any]) -> None:
    supervisor.forward(signal.SIGUSR1)
    drain = lifecycle.drain_on_termination()
    while not supervisor.all_have_listened and not drain.is_set():
        supervisor.poll()
    if not drain.is_set():
        log.info(
            "Listening on %s for HTTP and on %s for gRPC, with %d processes",
            format_address(settings["host"], settings["port"]),
            format_address(settings["host"], settings["grpc_port"]),
            settings["api_server_count"],
        )
    while not drain.is_set():
        supervisor.poll()
    supervisor.drain_gateways()
