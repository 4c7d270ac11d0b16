import gc
import os
from pathlib import Path

import hypothesis
import openai
import pytest
import torch

import tandem
from tests.support.models import thinking_model, tiny_model
from tests.support.tiers.cluster import Tiers, eventually
from tests.support.tiers.meddler import Meddler

# Other tests use the other cores, and threads that wait for one another there only spin.
torch.set_num_threads(1)

# By default, Hypothesis fails an example that takes over 0.2 s, or data that is slow to draw.
# It also draws other examples in each run.
hypothesis.settings.register_profile(
    "untimed",
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
    derandomize=True,
)
hypothesis.settings.load_profile("untimed")

# Workers take these first, so that none is left alone with a long file at the end.
LONGEST_FILES = (
    "benchmarks/gpu_report/test_rehearsal.py",
    "compute/triton/test_interpreter.py",
    "decoder/worker/test_tensor_parallel.py",
    "e2e/pools/test_freezes.py",
    "deploy/test_pods.py",
    "e2e/serving/test_real_model.py",
    "e2e/clients/test_clients.py",
    "e2e/families/test_parity.py",
    "tandem/cli/test_serve.py",
    "compute/triton/test_compilation.py",
    "e2e/pools/test_soak.py",
    "e2e/pools/test_failover.py",
    "e2e/pools/test_watchdog.py",
    "deploy/test_control_plane.py",
    "e2e/serving/test_quantised.py",
    "e2e/telemetry/test_set_up.py",
    "tandem/verify/test_verify.py",
    "e2e/pools/test_last_replica.py",
)


def pytest_configure(config):
    # Or xdist would hand out the files by how many tests they have.
    config.option.loadscopereorder = False


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make many objects that stay, so looking through them for garbage is wasted time."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        rank_of = {Path(__file__).parent / name: at for at, name in enumerate(LONGEST_FILES)}
        items.sort(key=lambda item: rank_of.get(item.path, len(rank_of)))


@pytest.fixture(autouse=True)
def _keeps_its_scheduling_policy():
    """A library that made this thread real-time would starve the tests in other processes."""
    policy = getattr(os, "sched_getscheduler", lambda _: None)
    before = policy(0)
    yield
    assert policy(0) == before


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return tiny_model.write(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def tiers(tmp_path_factory):
    """Tiers that stop with their test module, because even an idle tier costs CPU time."""
    with Tiers(tmp_path_factory.mktemp("logs")) as started:
        yield started


@pytest.fixture(scope="session")
def _lasting_tiers(tmp_path_factory):
    with Tiers(tmp_path_factory.mktemp("logs")) as started:
        yield started


@pytest.fixture(scope="session")
def encoder(_lasting_tiers, tiny):
    return _lasting_tiers.start("encoder", tiny, threads=2)


@pytest.fixture(scope="session")
def _server(_lasting_tiers, tiny, encoder):
    return _lasting_tiers.server(tiny, encoder)


@pytest.fixture
def server(_server):
    """The tiny model with default settings. After each test, it must hold no request's memory."""
    yield _server
    eventually(_server.holds_nothing)


@pytest.fixture
def client(server):
    with tandem.Client(server.tiers[0].address) as connected:
        yield connected


@pytest.fixture
def api(server):
    """The official openai package."""
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as connected:
        yield connected


@pytest.fixture(scope="module")
def _meddled(tiers, tiny, encoder):
    with Meddler(encoder) as meddler:
        yield tiers.server(tiny, encoder, through=meddler.address), meddler


@pytest.fixture
def meddled(_meddled):
    """A server that reaches its encoder through a Meddler, and that Meddler."""
    server, meddler = _meddled
    yield server, meddler
    meddler.behave()
    eventually(server.holds_nothing)


@pytest.fixture(scope="module")
def _cramped(tiers, tiny, encoder, tmp_path_factory):
    return tiers.server(
        tiny,
        encoder,
        threads=2,
        max_model_len=400,
        kv_cache_gb=0.00011,
        max_num_batched_tokens=7,
        embedding_budget_gb=0.00004,
        gateway_flags={
            "max_body_mb": 0.5,
            "files_gb": 0.001,
            "spool_dir": tmp_path_factory.mktemp("files"),
            "media_io_kwargs": '{"video": {"num_frames": 3}}',
        },
    )


@pytest.fixture
def cramped(_cramped):
    """The tiny model with a cache of barely one short context, and 7 tokens a step."""
    yield _cramped
    eventually(_cramped.holds_nothing)


@pytest.fixture(scope="module")
def thinker(tiers, tiny, tmp_path_factory):
    """A server whose model thinks, and then answers, always in the same words."""
    model = thinking_model.write(tiny, tmp_path_factory.mktemp("thinker"))
    return tiers.server(model, tiers.start("encoder", model))
