import pytest

from tests.tandem.batch.gateway_proxy import GatewayProxy


@pytest.fixture
def proxy(server):
    with GatewayProxy(server.gateway) as proxy:
        yield proxy
