import openai
import pytest

import tandem
from tests.support import thinking_model, tiny_model
from tests.support.cluster import Tiers, eventually
from tests.support.meddler import Meddler


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return tiny_model.write(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiers(tmp_path_factory):
    with Tiers(tmp_path_factory.mktemp("logs")) as started:
        yield started


@pytest.fixture(scope="session")
def encoder(tiers, tiny):
    return tiers.start("encoder", tiny)


@pytest.fixture(scope="session")
def _server(tiers, tiny, encoder):
    return tiers.server(tiny, encoder)


@pytest.fixture
def server(_server):
    """The tiny model with default settings. Whatever a test did, nothing may stay held."""
    yield _server
    eventually(_server.holds_nothing, 20)


@pytest.fixture
def client(server):
    with tandem.Client(server.tiers[0].address) as connected:
        yield connected


@pytest.fixture
def api(server):
    """The official openai package."""
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as connected:
        yield connected


@pytest.fixture(scope="session")
def _meddled(tiers, tiny, encoder):
    with Meddler(encoder) as meddler:
        yield tiers.server(tiny, encoder, through=meddler.address), meddler


@pytest.fixture
def meddled(_meddled):
    """A server that reaches its encoder through a Meddler, and that Meddler."""
    server, meddler = _meddled
    yield server, meddler
    meddler.behave()
    eventually(server.holds_nothing, 20)


@pytest.fixture(scope="session")
def _cramped(tiers, tiny, encoder):
    return tiers.server(
        tiny,
        encoder,
        max_model_len=400,
        kv_cache_gb=0.00011,
        max_num_batched_tokens=7,
        embedding_budget_gb=0.00004,
        gateway_flags={
            "max_body_mb": 0.5,
            "files_gb": 0.001,
            "media_io_kwargs": '{"video": {"num_frames": 3}}',
        },
    )


@pytest.fixture
def cramped(_cramped):
    """The tiny model with a cache of barely one short context, and 7 tokens a step."""
    yield _cramped
    eventually(_cramped.holds_nothing, 20)


@pytest.fixture(scope="session")
def thinker(tiers, tiny, tmp_path_factory):
    """A server whose model thinks, and then answers, always in the same words."""
    model = thinking_model.write(tiny, tmp_path_factory.mktemp("thinker"))
    return tiers.server(model, tiers.start("encoder", model))
