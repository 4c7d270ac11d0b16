"""Tandem serves vision-language models. The names in `__all__` are its whole Python API."""

import os

# gRPC reads this when it is imported. By default it logs every connection that closes.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

from tandem.batch import BatchError, BatchReport, BatchStopped, run_batch
from tandem.client.asynchronous import AsyncClient, AsyncStream
from tandem.client.inputs import Media, Message
from tandem.client.results import (
    Answer,
    Choice,
    Delta,
    Logprob,
    MediaReport,
    ModelInfo,
    TokenCount,
    ToolCall,
    ToolCallDelta,
    Usage,
)
from tandem.client.synchronous import Client, Stream
from tandem.launcher.local import launch
from tandem_core.errors import (
    ContextLengthExceeded,
    CrashedReplica,
    DeadlineExceeded,
    InvalidApiKey,
    InvalidMedia,
    InvalidRequest,
    MediaTooLarge,
    ModelNotFound,
    Overloaded,
    StartupError,
    TandemError,
    Unavailable,
)

__all__ = [
    "Answer",
    "AsyncClient",
    "AsyncStream",
    "BatchError",
    "BatchReport",
    "BatchStopped",
    "Choice",
    "Client",
    "ContextLengthExceeded",
    "CrashedReplica",
    "DeadlineExceeded",
    "Delta",
    "InvalidApiKey",
    "InvalidMedia",
    "InvalidRequest",
    "Logprob",
    "Media",
    "MediaReport",
    "MediaTooLarge",
    "Message",
    "ModelInfo",
    "ModelNotFound",
    "Overloaded",
    "StartupError",
    "Stream",
    "TandemError",
    "TokenCount",
    "ToolCall",
    "ToolCallDelta",
    "Unavailable",
    "Usage",
    "launch",
    "run_batch",
]
