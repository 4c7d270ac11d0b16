"""Two servers that start together must not choose the same port for their tiers."""

import socket
import sys

import pytest

from tandem.launcher.ports import LOOPBACK, reserved_ports


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can hold a port for another socket")
def test_a_reserved_port_is_not_handed_out_again_but_can_be_listened_on():
    with reserved_ports(200) as reserved:
        # If the ports were merely free, about 50 of these would be among them.
        for _ in range(2000):
            with reserved_ports(1) as [port]:
                assert port not in reserved
        with socket.create_server((LOOPBACK, reserved[0])):
            socket.create_connection((LOOPBACK, reserved[0])).close()
