"""`tandem.launch`: runs the tiers on this machine during a `with` block."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from tandem.client.synchronous import Client
from tandem.launcher.ports import reserved_ports
from tandem_core.errors import StartupError, did_you_mean
from tandem_core.model.checkpoint import DEFAULT_MODEL
from tandem_core.runtime.addresses import LOOPBACK


@contextmanager
def launch(model: "str | os.PathLike[str]" = DEFAULT_MODEL, **settings: object) -> Iterator[Client]:
    """Starts the tiers for a model, yields a client, and stops them afterwards.

    `model` is a Hugging Face model name or a folder. `settings` are the flags of `tandem serve`,
    such as `max_model_len=4096`. Free ports are used unless `port` or `grpc_port` is given. The
    tiers log to standard error.
    """
    # Imported here, so that a program that only needs the client does not wait for them.
    from tandem import flags
    from tandem.launcher.tiers import launch_tiers

    known = {key: flag for flag in flags.SERVING for key in (flag.key, flag.short_name) if key}
    given = {}
    for key, value in settings.items():
        if key not in known:
            raise StartupError(f"{key} is not a flag of `tandem serve`.{did_you_mean(key, known)}")
        if value is not None:
            given[known[key].key] = known[key].parse(value)
    with reserved_ports(2) as (port, grpc_port):
        defaults = {"host": LOOPBACK, "port": port, "grpc_port": grpc_port, "log_level": "warning"}
        with launch_tiers(os.fspath(model), defaults | given) as tiers, tiers.client() as client:
            yield client
