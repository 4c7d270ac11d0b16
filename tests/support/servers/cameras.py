"""A real RTSP server and an MJPEG camera, both on loopback."""

import io
import itertools
import json
import subprocess
import threading
import time
from contextlib import suppress
from urllib.parse import quote

import av

from tests.support.patience import eventually
from tests.support.servers.loopback import HttpServer, QuietHandler, wait_until_listening
from tests.support.tiers.ports import free_ports
from tests.support.tools import program

USER, PASSWORD = "admin", "hunter2@x#y"


class MediaMtx:
    """Readers need the password. `kill` and `start` make an outage, and publishers come back."""

    def __init__(self, folder, certificate=None):
        """With `certificate`, a PEM file that has the key too, it also serves rtsps."""
        self._folder, self._program = folder, program("mediamtx")
        self.port, self.tls_port = free_ports(2)
        self._certificate = certificate
        self._process, self._publishers = None, []
        self._is_closed = threading.Event()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._is_closed.set()
        self.kill()
        for publisher in self._publishers:
            publisher.join()

    def url(self, path, password=PASSWORD):
        return f"rtsp://{USER}:{quote(password, safe='')}@127.0.0.1:{self.port}/{path}"

    def start(self):
        settings = {
            **dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False),
            "rtspAddress": f"127.0.0.1:{self.port}",
            "rtspTransports": ["tcp"],
            "authInternalUsers": [
                {"user": "any", "permissions": [{"action": "publish"}]},
                {"user": USER, "pass": PASSWORD, "permissions": [{"action": "read"}]},
            ],
            "paths": {"all_others": {}},
        }
        if self._certificate:
            settings |= dict.fromkeys(("rtspServerKey", "rtspServerCert"), str(self._certificate))
            settings |= {"rtspEncryption": "optional", "rtspsAddress": f"127.0.0.1:{self.tls_port}"}
        (self._folder / "mediamtx.yml").write_text(json.dumps(settings))
        with (self._folder / "mediamtx.log").open("wb") as log:
            self._process = subprocess.Popen(
                [self._program, "mediamtx.yml"], cwd=self._folder, env={}, stdout=log, stderr=log
            )
        wait_until_listening(self.port, self._process, self.log)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def log(self):
        return (self._folder / "mediamtx.log").read_text()

    def publish(self, path, video):
        """Loops a video (bytes or a file's path) in real time. Returns the URL to read it from."""
        data = video if isinstance(video, bytes) else video.read_bytes()
        publisher = threading.Thread(target=self._keep_publishing, args=(path, data), daemon=True)
        publisher.start()
        self._publishers.append(publisher)
        eventually(lambda: f"is publishing to path '{path}'" in self.log())
        return self.url(path)

    def _keep_publishing(self, path, data):
        while not self._is_closed.wait(0.05):
            with suppress(av.FFmpegError, OSError):
                self._publish(f"rtsp://127.0.0.1:{self.port}/{path}", data)

    def _publish(self, url, data):
        with (
            av.open(io.BytesIO(data)) as source,
            av.open(url, "w", "rtsp", container_options={"rtsp_transport": "tcp"}) as output,
        ):
            video = source.streams.video[0]
            stream = output.add_stream_from_template(video, opaque=True)
            output.start_encoding()
            began_at = time.monotonic()
            for lap in itertools.count():
                source.seek(0)
                for packet in filter(lambda packet: packet.size, source.demux(video)):
                    packet.pts += lap * video.duration
                    packet.dts += lap * video.duration
                    due_at = began_at + float(packet.dts * video.time_base)
                    if self._is_closed.wait(due_at - time.monotonic()):
                        return
                    packet.stream = stream
                    output.mux(packet)


class MjpegCamera(HttpServer):
    """Loops JPEG files. While `filler` is not None, it sends those bytes instead of pictures."""

    def __init__(self, pictures, rate=10):
        super().__init__(_MjpegHandler)
        self.pictures, self.rate, self.filler = pictures, rate, None
        self.paths = []  # One for each connection.
        self.url += "/video"


class _MjpegHandler(QuietHandler):
    def do_GET(self):
        camera = self.server
        camera.paths.append(self.path)
        self.send_response(200)
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        self.end_headers()
        for picture in itertools.cycle(camera.pictures):
            head = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n"
            part = head % len(picture) + picture + b"\r\n"
            self.wfile.write(part if camera.filler is None else camera.filler)
            if camera.is_closed.wait(1 / camera.rate):
                return
