"""Two servers that start together must not choose the same port for their tiers."""

import socket
import sys

import pytest

from tandem.launcher.ports import reserved_ports, shared_port
from tandem_core.errors import StartupError
from tandem_core.runtime.addresses import LOOPBACK, listen_on


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can hold a port for another socket")
def test_a_reserved_port_is_not_handed_out_again_but_can_be_listened_on():
    with reserved_ports(200) as reserved:
        # If the ports were merely free, about 50 of these would be among them.
        for _ in range(2000):
            with reserved_ports(1) as [port]:
                assert port not in reserved
        with socket.create_server((LOOPBACK, reserved[0])):
            socket.create_connection((LOOPBACK, reserved[0])).close()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can hold a port for another socket")
def test_a_shared_port_is_refused_to_others_even_before_its_processes_listen():
    with reserved_ports(1) as [port], shared_port(LOOPBACK, port, "--port"):
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((LOOPBACK, port))
        with pytest.raises(StartupError, match="in use"), shared_port(LOOPBACK, port, "--port"):
            pass
        with pytest.raises(StartupError, match="in use"):
            listen_on(LOOPBACK, port, "--port")
        with listen_on(LOOPBACK, port, "--port", reuse_port=True):
            socket.create_connection((LOOPBACK, port)).close()
