"""A real S3 server and a scripted web server, both on loopback."""

import json
import os
import subprocess
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

from tests.support.servers.loopback import HttpServer, QuietHandler, wait_until_listening
from tests.support.tiers.ports import free_ports
from tests.support.tools import program

KEY, SECRET = "tandemtestkey", "tandem/test+secret"
BUCKET = "clips"


class SeaweedFs:
    """The S3 gateway is a process of its own, so that a test can kill it and start it again."""

    def __init__(self, folder):
        self._folder, self._weed = folder, program("weed")
        self._ports = free_ports(8)
        self.endpoint = f"http://127.0.0.1:{self._ports[6]}"
        self._server = self._gateway = None
        # With these, no library reads the user's keys, or asks a metadata service for some.
        self.environment = {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }

    def __enter__(self):
        import s3fs

        ports = iter(self._ports)
        listeners = [
            f"-{part}.{kind}={next(ports)}"
            for part in ("master", "volume", "filer")
            for kind in ("port", "port.grpc")
        ]
        self._server = self._run(
            *("server", "-ip=127.0.0.1", "-dir=.", "-filer", "-master.telemetry=false", *listeners),
            *("-master.volumeSizeLimitMB=1000", "-volume.max=20", "-volume.minFreeSpace=0"),
            *("-master.peers=none", "-filer.localSocket=f.sock"),
        )
        try:
            self.start()
            self.fs = s3fs.S3FileSystem(
                key=KEY, secret=SECRET, endpoint_url=self.endpoint, use_listings_cache=False
            )
            self.fs.call_s3("create_bucket", Bucket=BUCKET)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in filter(None, (self._gateway, self._server)):
            process.kill()
            process.wait()
        for port in self._ports:  # No flag moves these.
            for leftover in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                leftover.unlink()

    def start(self):
        identity = {"name": "test", "actions": ["Admin", "Read", "List", "Write"]}
        identity["credentials"] = [{"accessKey": KEY, "secretKey": SECRET}]
        (self._folder / "keys.json").write_text(json.dumps({"identities": [identity]}))
        filer, filer_grpc, port, grpc = self._ports[4:]
        for needed in (self._ports[2], filer_grpc):
            self._wait_for(needed, self._server)
        self._gateway = self._run(
            *("s3", f"-filer=127.0.0.1:{filer}.{filer_grpc}", "-config=keys.json"),
            *(f"-port={port}", f"-port.grpc={grpc}", "-port.iceberg=0", "-localSocket=s3.sock"),
        )
        self._wait_for(port, self._gateway)

    def kill(self):
        self._gateway.kill()
        self._gateway.wait()

    def put(self, files):
        """Takes the content of each key, and returns the URLs."""
        self.fs.pipe({f"{BUCKET}/{key}": data for key, data in files.items()}, batch_size=8)
        return [f"s3://{BUCKET}/{key}" for key in files]

    def _run(self, command, *flags):
        with (self._folder / f"{command}.log").open("ab") as log:
            arguments = [self._weed, "-logtostderr", command, "-ip.bind=127.0.0.1", *flags]
            return subprocess.Popen(arguments, cwd=self._folder, env={}, stdout=log, stderr=log)

    def _wait_for(self, port, process):
        wait_until_listening(port, process, lambda: f"SeaweedFS has exited. See {self._folder}")


class WebServer(HttpServer):
    """Serves `files`. `script(path, query)` may return a status, "cut" or "stall" instead."""

    def __init__(self, files, *, has_ranges=True, has_lengths=True):
        super().__init__(_Handler)
        self.files, self.has_ranges, self.has_lengths = files, has_ranges, has_lengths
        self.script = lambda path, query: None
        self.requests = Counter()  # By path.


class _Handler(QuietHandler):
    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        path = unquote(url.path).removeprefix("/")
        server.requests[path] += 1
        action = server.script(path, url.query)
        data = action if isinstance(action, bytes) else server.files.get(path)
        if isinstance(action, int) or data is None:
            self.send_error(action or 404, explain=self.path)  # Real servers repeat the query too.
            return
        headers = {"ETag": f'"{hash(data)}"'}
        if span := server.has_ranges and self.headers["Range"]:
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            if first >= len(data):
                self.send_error(416)
                return
            headers["Content-Range"] = f"bytes {first}-{min(last, len(data) - 1)}/{len(data)}"
            data = data[first : last + 1]
        if server.has_lengths:
            headers["Content-Length"] = str(len(data))
        self.send_response(206 if span else 200)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if action in ("cut", "stall") else data)
        if action == "stall":
            server.is_closed.wait()
