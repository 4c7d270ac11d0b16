import tempfile
from pathlib import Path

import pytest

from tests.support.messages import scene
from tests.tandem.batch.gateway_proxy import GatewayProxy


@pytest.fixture
def folder():
    """24 images. The path is short enough for the Unix sockets of Ray and of the proxy."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        for number in range(24):
            scene(number, (48, 32)).save(f"{name}/{number}.png")
        yield Path(name)


@pytest.fixture
def proxy(server, folder):
    with GatewayProxy(server.gateway, socket=folder / "gateway") as proxy:
        yield proxy
