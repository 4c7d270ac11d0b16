"""The HTTP server at --metrics-port. Its own threads answer even while the tier loads or stalls."""

import logging
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from tandem_core.runtime.addresses import listen_on
from tandem_core.runtime.health import METRICS_CONTENT_TYPE, Health
from tandem_core.v1.replica_pb2 import CONDITION_SERVING, Condition

_PLAIN = "text/plain; charset=utf-8"

log = logging.getLogger(__name__)


class StatusServer(ThreadingTCPServer):
    """Serves until the process ends."""

    daemon_threads = True

    def __init__(self, host: str, port: int, get_health: Callable[[], Health | None]) -> None:
        self._get_health = get_health
        super().__init__((host, port), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listen_on(host, port, "--metrics-port")
        threading.Thread(target=self.serve_forever, args=[None], name="status", daemon=True).start()

    def answer(self, path: str) -> tuple[HTTPStatus, str, bytes]:
        match path, self._get_health():
            case "/metrics", health:
                return HTTPStatus.OK, METRICS_CONTENT_TYPE, health.metrics() if health else b""
            case "/health", _:
                return HTTPStatus.OK, _PLAIN, b"alive\n"
            case "/ready", None:
                return HTTPStatus.SERVICE_UNAVAILABLE, _PLAIN, b"loading\n"
            case "/ready", Health(condition=condition):
                is_ready = condition == CONDITION_SERVING
                word = Condition.Name(condition).removeprefix("CONDITION_").lower()
                status = HTTPStatus.OK if is_ready else HTTPStatus.SERVICE_UNAVAILABLE
                return status, _PLAIN, f"{word}\n".encode()
        return HTTPStatus.NOT_FOUND, _PLAIN, b"This port has /metrics, /health and /ready.\n"

    def handle_error(self, request: object, client_address: object) -> None:
        log.debug("A request to --metrics-port failed", exc_info=True)


class _Handler(BaseHTTPRequestHandler):
    server: StatusServer
    timeout = 10

    def do_GET(self) -> None:
        status, content_type, body = self.server.answer(self.path.partition("?")[0])
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self) -> None:
        self.do_GET()

    def log_message(self, format: str, *arguments: object) -> None:
        """Logs nothing, because probes come every few seconds."""
