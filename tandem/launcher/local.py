"""`tandem.launch`: the tiers on this machine, for the length of a `with` block."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from tandem import flags
from tandem.client.synchronous import Client
from tandem.launcher.ports import LOOPBACK, reserved_ports
from tandem.launcher.tiers import launch_tiers
from tandem_core.errors import StartupError, did_you_mean
from tandem_core.model.checkpoint import DEFAULT_MODEL


@contextmanager
def launch(model: "str | os.PathLike[str]" = DEFAULT_MODEL, **settings: object) -> Iterator[Client]:
    """Starts the tiers for a hub name or a folder, yields a client, and stops them afterwards.

    `settings` are the flags of `tandem serve`, such as `max_model_len=4096`. Ports are chosen
    freely unless `port` or `grpc_port` is given. The tiers log to standard error.
    """
    known = {key: flag for flag in flags.SERVING for key in (flag.key, flag.short_name) if key}
    for key in settings.keys() - known:
        raise StartupError(f"{key} is not a flag of `tandem serve`.{did_you_mean(key, known)}")
    given = {
        known[key].key: known[key].checked(value)
        for key, value in settings.items()
        if value is not None
    }
    with reserved_ports(2) as (port, grpc_port):
        own = {"host": LOOPBACK, "port": port, "grpc_port": grpc_port, "log_level": "warning"}
        with launch_tiers(os.fspath(model), own | given) as tiers, tiers.client() as client:
            yield client
