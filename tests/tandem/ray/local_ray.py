"""Runs a Ray driver that can reach nothing but this machine's files and Unix sockets."""

import fcntl
import os
import socket
import struct
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.tools import program

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


@contextmanager
def driver(module, home, *arguments):
    """Yields the process of `python -m module`. When it ends, so do all of Ray's processes."""
    namespaces = ["--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
    unshare = [program("unshare"), *namespaces]
    if subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("This user may not make namespaces")
    # Without this file, Ray asks the clouds' metadata addresses, even with usage stats off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    variables = {
        "HOME": str(home),
        "AWS_EC2_METADATA_DISABLED": "true",
        "RAY_USAGE_STATS_ENABLED": "0",
        # On any system, this makes Ray use the loopback address.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    command = [*unshare, sys.executable, "-m", module, *map(str, arguments)]
    with subprocess.Popen(command, env=os.environ | variables) as process:
        try:
            yield process
        finally:
            process.kill()


def start_ray():
    """Only the module that `driver` runs may call this."""
    import ray

    assert [name for _, name in socket.if_nameindex()] == ["lo"], "It needs its own network"
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    ray.init(
        "local",
        num_cpus=3,
        num_gpus=0,
        include_dashboard=False,
        object_store_memory=80 << 20,
        _node_ip_address="127.0.0.1",
        _temp_dir=str(Path.home()),
    )
