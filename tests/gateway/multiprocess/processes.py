"""A gateway with two processes, and connections that reach a chosen one."""

import copy
import sqlite3
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from tests.support.metrics import samples_in
from tests.support.patience import LONGEST_TEST_S, PATIENCE_S
from tests.support.tiers.cluster import PLAIN_HTTP, Server, eventually
from tests.support.tiers.ports import free_ports


class Processes:
    def __init__(self, tiers, behind, **flags):
        _, encoder, decoder = behind.tiers
        wiring = {"port": free_ports(1)[0], "encoder": encoder.address, "decoder": decoder.address}
        self.tier = tiers.start("gateway", behind.model, api_server_count=2, **wiring | flags)
        self.parent = psutil.Process(self.tier.process.pid)
        self._server = Server(behind.model, self.tier, encoder, decoder)
        self._clients = ExitStack()
        eventually(lambda: "with 2 processes" in self.log or self.tier.process.poll() is not None)
        assert self.tier.process.poll() is None, self.log

    @property
    def log(self):
        return self.tier.log.read_text()

    def children(self):
        """Waits until two processes serve. The older one is first."""

        def serving():
            found = [child for child in self.parent.children() if _count_listeners(child) == 3]
            return len(found) == 2 and sorted(found, key=psutil.Process.create_time)

        return eventually(serving)

    def at(self, process, is_ready=True, **options):
        """A Server whose `http` is one connection, which the kernel has given to `process`."""
        limits = httpx.Limits(max_connections=1, keepalive_expiry=None)
        usual = {"base_url": self._server.url, "timeout": LONGEST_TEST_S, **PLAIN_HTTP}

        def connect():
            http = httpx.Client(limits=limits, **usual | options)
            stream = http.get("/health").extensions["network_stream"]
            _, port = stream.get_extra_info("client_addr")
            if any(each.raddr and each.raddr.port == port for each in process.net_connections()):
                self._clients.callback(http.close)
                return http
            return http.close()

        server = copy.copy(self._server)
        server.http = eventually(connect)
        eventually(lambda: not is_ready or server.http.get("/ready").is_success)
        return server

    def both(self, **options):
        return [self.at(child, **options) for child in self.children()]

    def database(self):
        files = self.children()[0].open_files()
        return next(Path(file.path) for file in files if file.path.endswith("gateway.db"))

    @contextmanager
    def frozen(self, process):
        with closing(sqlite3.connect(self.database(), PATIENCE_S)) as connection:
            connection.execute("BEGIN IMMEDIATE")  # The process must not freeze with this lock.
            process.suspend()
            eventually(lambda: process.status() == psutil.STATUS_STOPPED)
        try:
            yield
        finally:
            process.resume()

    def disconnect(self):
        self._clients.close()


def _count_listeners(process):
    with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
        return sum(each.status == psutil.CONN_LISTEN for each in process.net_connections())
    return 0


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def metric(server, name, **labels):
    samples = samples_in(server.http.get("/metrics").raise_for_status().text)
    [value] = (each.value for each in samples if (each.name, each.labels) == (name, labels))
    return value
