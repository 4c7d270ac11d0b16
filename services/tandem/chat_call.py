"""One Chat call to a gateway, uploading files in chunks if it asks for them."""

import hashlib
import queue
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path

import grpc

from tandem_core import rpc
from tandem_core.contract import CHUNK_BYTES
from tandem_core.errors import InvalidMedia
from tandem_core.v1 import gateway_pb2 as pb
from tandem_core.v1.gateway_pb2_grpc import GatewayStub
from tandem_core.v1.media_pb2 import Source, UploadChunk


def source_of(path: Path) -> Source:
    try:
        with path.open("rb") as file:
            return Source(
                digest=hashlib.file_digest(file, "sha256").digest(), size_bytes=file.tell()
            )
    except OSError as error:
        raise InvalidMedia(f"The file cannot be read: {error.strerror}.") from error


def chat(
    address: str, completion: pb.Completion, files: Mapping[bytes, Path]
) -> Generator[pb.ChatResponse, None, None]:
    """Yields all but upload requests, which it answers from `files`, by digest."""
    wanted: queue.SimpleQueue[Source | None] = queue.SimpleQueue()

    def requests() -> Iterator[pb.ChatRequest]:
        yield pb.ChatRequest(completion=completion)
        while source := wanted.get():
            with files[source.digest].open("rb") as file:
                for at in range(0, source.size_bytes, CHUNK_BYTES):
                    data = file.read(min(CHUNK_BYTES, source.size_bytes - at))
                    yield pb.ChatRequest(chunk=UploadChunk(data=data))

    with grpc.insecure_channel(address, rpc.CHANNEL_OPTIONS) as channel:
        try:
            with rpc.calling(f"The gateway at {address}"):
                for response in GatewayStub(channel).Chat(requests()):
                    if response.HasField("upload"):
                        wanted.put(response.upload.source)
                    else:
                        yield response
        finally:
            wanted.put(None)
