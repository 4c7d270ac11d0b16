"""The OTEL_* variables, a frozen or dead collector, a blocked log, and the probes."""

import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import tandem
from tandem_core.telemetry import tracing
from tandem_core.v1 import gateway_pb2 as pb
from tandem_gateway.telemetry.transcript import Transcript
from tests.e2e.telemetry.callers import Caller, lines_of
from tests.support.messages import image, scene, user
from tests.support.metrics import samples_in, value_of
from tests.support.servers.collector import environment_for
from tests.support.tiers.cluster import (
    PATIENCE_S,
    PLAIN_HTTP,
    Server,
    body_of,
    eventually,
    plain_get,
)
from tests.support.tiers.forking import WithEnvironment
from tests.support.tiers.ports import free_ports
from tests.tandem.cli.test_serve import run

slow = pytest.mark.slow


@pytest.fixture
def gateway_with(tiers, traced):
    started = []

    def start(variables, **flags):
        started.append(tiers.gateway(traced, prepare=WithEnvironment(variables), **flags))
        return started[-1]

    yield start
    for server in started:
        server.tiers[0].stop()


def other_log_lines(server):
    """What a gateway logs besides its start, its requests and its stop."""
    lines = server.tiers[0].log.read_text().split("Listening")[1].splitlines()[1:]
    # An answer can reach its caller before its call is closed, and a stop then waits for that.
    return [line for line in lines if line[0] != "{" and "Stopping:" not in line]


@slow
def test_content_is_traced_when_asked_for_but_never_logged(gateway_with, collector, caller):
    names = {"OTEL_SERVICE_NAME": "tandem-gateway", "OTEL_RESOURCE_ATTRIBUTES": "team=video"}
    server = gateway_with(collector.environment | names | {tracing.CAPTURE_VARIABLE: "true"})
    reply = caller.post(server, user(image(scene(940), detail="low"), "Wanted words")).json()
    (refused := Caller()).post(server, user("Hi"), model="Wanted name")
    root = collector.trace(caller.trace_id, "gateway:chat")["gateway:chat"]

    [asked], [answer] = (
        json.loads(root.attributes[f"gen_ai.{way}put.messages"]) for way in ("in", "out")
    )
    assert [part["type"] for part in asked["parts"]] == ["media", "text"]
    assert asked["parts"][1]["content"] == "Wanted words" and len(str(asked)) < 200
    assert answer["parts"][0]["content"] == reply["choices"][0]["message"]["content"]
    assert root.resource["team"] == "video"
    assert (
        "Wanted name" in collector.trace(refused.trace_id, "gateway:chat")["gateway:chat"].message
    )
    assert refused.line(server) and "Wanted" not in server.tiers[0].log.read_text()


def test_a_huge_conversation_is_traced_by_its_end_and_says_that_it_is_cut():
    turns = [pb.Message(role="user", parts=[pb.Part(text=str(n % 10) * 9000)]) for n in range(500)]
    text = Transcript(pb.Completion(messages=turns)).attributes()["gen_ai.input.messages"]

    kept = [message["parts"][0]["content"] for message in json.loads(text)]
    assert len(text) < 33_000 and kept[-1] == "9" * 9000 and kept[0].endswith("6 [...]")


@slow
@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_a_frozen_collector_holds_up_neither_requests_nor_stopping(gateway_with, protocol):
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        # An export would outlast the test, so whatever waited for one would never end.
        forever = {"OTEL_EXPORTER_OTLP_TIMEOUT": "100000", "OTEL_BSP_MAX_QUEUE_SIZE": "8"}
        forever["OTEL_BSP_MAX_EXPORT_BATCH_SIZE"] = "4"
        server = gateway_with(environment_for(frozen.getsockname()[1], protocol) | forever)
        server.ask(user("Hi"), max_tokens=1)
        with frozen.accept()[0]:
            for _ in range(10):
                server.ask(user("Hi"), max_tokens=1)
            server.tiers[0].process.terminate()
            # OpenTelemetry by itself would wait 30 s for the export.
            assert server.tiers[0].process.wait(25) == 0

    assert len(lines_of(server)) == 11
    assert not other_log_lines(server)


@slow
@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_a_dead_collector_costs_one_warning(gateway_with, protocol):
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        brief = {"OTEL_EXPORTER_OTLP_TIMEOUT": "0.1"}
        server = gateway_with(environment_for(dead.getsockname()[1], protocol) | brief)
        log = server.tiers[0].log
        server.ask(user("Hi"), max_tokens=1)
        eventually(lambda: "Spans are dropped" in log.read_text())
        for _ in range(8):
            server.ask(user("Hi"), max_tokens=1)
            time.sleep(0.15)
        server.tiers[0].stop()

    [warning] = other_log_lines(server)
    assert "no reason given" not in warning


@slow
@pytest.mark.parametrize(
    "off", [{"OTEL_SDK_DISABLED": "true"}, {"OTEL_TRACES_EXPORTER": "none"}, None]
)
def test_tracing_that_is_off_starts_no_trace(gateway_with, collector, off):
    server = gateway_with(collector.environment | off if off else {"OTEL_SERVICE_NAME": "quiet"})
    server.ask(user("Hi"))

    assert eventually(lambda: lines_of(server))[0]["trace_id"] is None


@slow
def test_without_an_endpoint_the_sdk_is_not_loaded(tiny):
    result = run(
        "gateway",
        tiny,
        "--tier-metrics=nonsense",
        env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"},
    )

    assert "--tier-metrics takes HOST:PORT" in result.stderr and result.returncode == 1
    assert (
        "tandem_core.telemetry.tracing" in result.stderr
        and "opentelemetry.sdk" not in result.stderr
    )


def test_values_that_cannot_be_used_cost_a_warning_each(
    tiers, traced, collector, caller, monkeypatch
):
    unusable = {
        "OTEL_TRACES_EXPORTER": "console, OTLP",
        "OTEL_PROPAGATORS": "tracecontext,b3",
        "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/json",
        "OTEL_BSP_MAX_QUEUE_SIZE": "-1",
        "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT": "many",
        "OTEL_PYTHON_METER_PROVIDER": "missing",
    }
    for name, value in (collector.environment | unusable).items():
        monkeypatch.setenv(name, value)
    server = tiers.gateway(traced, is_forked=False)  # Some variables are read by an import.
    caller.post(server, user("Hi"))
    assert collector.trace(caller.trace_id, "gateway:chat")["gateway:chat"].parent == caller.span_id
    server.tiers[0].stop()

    log = server.tiers[0].log.read_text()
    warnings = "".join(line for line in log.splitlines() if "Ignoring" in line)
    assert all(name in warnings for name in unusable) and "Traceback" not in log
    assert warnings.count("Ignoring") == len(unusable)


@slow
def test_a_wrong_key_is_recorded_on_both_protocols_and_no_key_is_kept(
    gateway_with, collector, caller
):
    server = gateway_with(collector.environment, api_key="right-key-0123456789")
    caller.headers["authorization"] = "Bearer wrong-key-0123456789"
    caller.post(server, user("Hi"))
    with (
        tandem.Client(server.tiers[0].address, api_key="wrong-key-0123456789") as client,
        pytest.raises(tandem.InvalidApiKey),
    ):
        client.ask("Hi")
    lines = eventually(lambda: len(lines_of(server)) == 2 and lines_of(server))

    assert [(x["protocol"], x["outcome"]) for x in lines] == [
        ("http", "invalid_api_key"),
        ("grpc", "invalid_api_key"),
    ]
    assert all(collector.trace(x["trace_id"], "gateway:chat").spans[0].has_failed for x in lines)
    assert b"-key-" not in collector.received and "-key-" not in server.tiers[0].log.read_text()


@slow
def test_a_log_that_nobody_reads_costs_lines_and_no_request(tiny, traced):
    (port, grpc_port), (_, encoder, decoder) = free_ports(2), traced.tiers
    wiring = f"--encoder={encoder.address}", f"--decoder={decoder.address}"
    # With its usual room for thousands of lines, filling the queue would take long.
    shorten = "from tandem_gateway.telemetry.request_log import _lines; _lines.maxsize //= 80"
    command = [sys.executable, "-c", f"{shorten}; from tandem.__main__ import main; main()"]
    command += ["gateway", tiny, f"--port={port}", f"--grpc-port={grpc_port}", *wiring]
    with (
        subprocess.Popen(
            [*command, "--exit-with-stdin"], stdin=subprocess.PIPE, stderr=subprocess.PIPE
        ) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE_S, **PLAIN_HTTP) as http,
    ):
        assert any(b"Listening" in line for line in process.stderr)
        for _ in range(500):
            assert http.post("/v1/chat/completions", json={}).status_code == 400
        assert http.post("/v1/chat/completions", json=body_of([user("Hi")], {})).is_success
        samples = {each.name: each.value for each in samples_in(http.get("/metrics").text)}
        assert samples["tandem_gateway_dropped_log_lines_total"] > 0
        process.terminate()
        assert process.wait(PATIENCE_S) == 0


@slow
def test_a_dead_or_frozen_tier_only_lacks_its_series(gateway_with, traced):
    with socket.create_server(("127.0.0.1", 0)) as frozen, socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        ports = (
            frozen.getsockname()[1],
            dead.getsockname()[1],
            traced.tiers[2].flags["metrics_port"],
        )
        server = gateway_with({}, tier_metrics=",".join(f"127.0.0.1:{port}" for port in ports))

        assert value_of(server.tiers[0], "tandem_decoder_queued_tokens") == 0


class SlowToLoad:
    def __init__(self, cue, then):
        self.cue, self.then = cue, then

    def __call__(self):
        from tandem_decoder.worker.loading import Loader

        load = Loader.load
        Loader.load = lambda *arguments: eventually(self.cue.exists) and load(*arguments)
        self.then()


@slow
def test_the_probes_follow_a_decoder_from_loading_to_draining(tiers, tiny, fleet, tmp_path):
    [port], encoder, cue = free_ports(1), fleet.encoders[0], tmp_path / "load"
    decoder = tiers.start(
        "decoder",
        tiny,
        prepare=SlowToLoad(cue, fleet.faults),
        encoder=encoder.address,
        metrics_port=port,
        watchdog_timeout=3,
    )

    def wait_for_state(status, word):
        def probes():
            try:
                return [
                    plain_get(f"http://127.0.0.1:{port}/{path}") for path in ("health", "ready")
                ]
            except httpx.TransportError:
                return []

        eventually(
            lambda: (
                [(x.status_code, x.text) for x in probes()]
                == [(200, "alive\n"), (status, f"{word}\n")]
            )
        )

    wait_for_state(503, "loading")
    cue.touch()
    wait_for_state(200, "serving")
    behind = Server(tiny, fleet.gateways[0], encoder, decoder)
    server = tiers.gateway(behind)
    fleet.faults.arm("prefill")
    with fleet.faults.without_watchdog_exit(), ThreadPoolExecutor() as threads:
        asking = threads.submit(server.ask, user("Hi"), max_tokens=40)
        fleet.faults.wait_until_reached()
        wait_for_state(503, "stalled")
        decoder.process.terminate()
        wait_for_state(503, "draining")
        fleet.faults.release()
        assert len(asking.result().tokens) == 40
    server.tiers[0].stop()


@slow
def test_a_metrics_port_in_use_is_named(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run("encoder", tiny, f"--metrics-port={taken.getsockname()[1]}")

    assert result.returncode == 1 and "Change --metrics-port" in result.stderr
