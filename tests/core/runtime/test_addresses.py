import socket

import pytest

from tandem_core.runtime.addresses import listen_on


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="it needs IPv6")
def test_the_ipv6_wildcard_takes_ipv4_too():
    with listen_on("::", 0, "--port") as listener:
        port = listener.getsockname()[1]
        with socket.create_connection(("127.0.0.1", port)), listener.accept()[0] as accepted:
            assert accepted.getpeername()[0] == "::ffff:127.0.0.1"
