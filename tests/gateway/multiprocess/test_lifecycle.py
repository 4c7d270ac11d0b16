"""--api-server-count: ports, signals, and what happens when a replica or the parent dies."""

import signal
import socket
import subprocess
import sys

import pytest

from tests.gateway.multiprocess.processes import Processes, is_gone, metric
from tests.support.messages import user
from tests.support.tiers.cluster import PATIENCE_S, TANDEM, eventually, streamed_tokens
from tests.support.tiers.cues import holding
from tests.support.tiers.faults import KILLS_DECODERS
from tests.support.tiers.fleet import Fleet
from tests.support.tiers.ports import free_ports

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the flag needs Linux")


def assert_ports_are_free(gateway):
    for flag in ("port", "grpc_port"):
        socket.create_server(("127.0.0.1", gateway.tier.flags[flag])).close()


def test_no_process_is_ready_until_all_have_found_the_other_tiers(tiers, server):
    [port] = free_ports(1)
    gateway = Processes(tiers, server, decoder=f"127.0.0.1:{port}")
    quick, slow = gateway.children()
    first = gateway.at(quick, is_ready=False)
    with gateway.frozen(slow):
        tiers.start("decoder", server.model, port=port, encoder=server.tiers[1].address)
        eventually(lambda: "Some of the gateway's processes" in first.http.get("/ready").text)
        assert metric(first, "tandem_gateway_replicas", tier="decoder") == 0
    eventually(lambda: first.http.get("/ready").is_success)
    gateway.at(slow, is_ready=False).ask(user("Hi"))


def test_sigterm_lets_the_answers_of_all_processes_end(tiers, server, tmp_path):
    gateway = Processes(tiers, server, spool_dir=tmp_path)
    children, (first, second), idle = gateway.children(), gateway.both(), gateway.both()
    database = gateway.database()
    gateway.parent.send_signal(signal.SIGUSR1)
    eventually(lambda: all(f"(process {child.pid}) has" in gateway.log for child in children))

    with holding() as salt:
        streams = [each.stream(user("Hi"), cache_salt=salt) for each in (first, second)]
        answers = [stream.__enter__() for stream in streams]
        children[0].terminate()  # As systemd does, which signals every process of a service.
        gateway.parent.terminate()
        for each in idle:
            eventually(lambda each=each: each.http.get("/ready").status_code == 503)
    assert list(map(streamed_tokens, answers)) == [server.ask(user("Hi")).tokens] * 2
    assert gateway.tier.process.wait(PATIENCE_S) == 0
    assert all(map(is_gone, children))
    assert not list(tmp_path.iterdir()) and not database.parent.exists()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=lambda stop: stop.name)
def test_no_process_outlives_a_parent_that_stops_at_once(tiers, server, tmp_path, stop):
    gateway = Processes(tiers, server, spool_dir=tmp_path)
    children = gateway.children()
    with holding() as salt, gateway.at(children[1]).stream(user("Hi"), cache_salt=salt) as chunks:
        gateway.parent.send_signal(stop)
        assert list(chunks)[-1]["error"]["code"] == "unavailable"
    assert gateway.tier.process.wait(PATIENCE_S) == (0 if stop == signal.SIGINT else -stop)
    eventually(lambda: all(map(is_gone, children)))
    assert_ports_are_free(gateway)


@pytest.mark.parametrize("flag", ["port", "grpc-port"])
def test_a_port_is_refused_even_if_its_server_would_share_it(tiny, flag):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        ports = dict(zip(("port", "grpc-port"), free_ports(2), strict=True)) | {flag: port}
        flags = ["--api-server-count=2", *(f"--{name}={value}" for name, value in ports.items())]
        result = subprocess.run(
            [*TANDEM, "gateway", tiny, *flags], capture_output=True, text=True, timeout=PATIENCE_S
        )
    assert result.returncode == 1
    assert f"127.0.0.1:{port}: Address already in use. Change --{flag} " in result.stderr


def test_a_request_that_crashed_decoders_is_refused_by_the_other_process(tiers, tiny, tmp_path):
    fleet = Fleet(tiers, tiny, tmp_path, 1)
    first, second = Processes(tiers, fleet.servers[0]).both()
    with fleet.supervised():
        errors = [
            each.post(user("Hi"), cache_salt=KILLS_DECODERS).json()["error"]
            for each in (first, second)
        ]
    assert [error["code"] for error in errors] == ["crashed_replica"] * 2
    assert ["a short while ago" in error["message"] for error in errors] == [False, True]
