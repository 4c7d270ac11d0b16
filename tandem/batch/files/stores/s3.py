"""Reads s3:// URLs."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import fsspec
from botocore import exceptions
from s3fs import S3FileSystem

from tandem.batch.files.stores import base
from tandem.batch.files.stores.base import BadCredentials, Fault, Response, Store, Unreadable
from tandem.batch.files.stores.http import network_fault
from tandem.batch.files.types import Stat
from tandem.batch.files.url import Url

_BAD_CREDENTIALS = {
    *("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken"),
    *("TokenRefreshRequired", "InvalidClientTokenId", "RequestTimeTooSkewed"),
    "AuthorizationHeaderMalformed",
}


class S3(Store):
    """It makes S3's own calls: one request gives an object and its version, and lists are paged."""

    def __init__(self) -> None:
        config = {
            "connect_timeout": base.CONNECT_TIMEOUT_S,
            "read_timeout": base.STALL_TIMEOUT_S,
            "max_pool_connections": 64,
            "retries": {"total_max_attempts": 1},  # The job has its own retries.
            **fsspec.config.conf.get("s3", {}).get("config_kwargs", {}),
        }
        self._fs = S3FileSystem(config_kwargs=config, skip_instance_cache=True)
        self._fs.retries = 1

    @asynccontextmanager
    async def get(self, url: Url, span: range | None = None) -> AsyncIterator[Response]:
        part = {"Range": base.range_header(span)} if span else {}
        reply = await self._call("get_object", Bucket=url.host, Key=url.key, **part)
        try:
            yield Response(_stat(reply), reply["Body"].iter_chunks(base.CHUNK_BYTES), bool(span))
        finally:
            reply["Body"].close()

    async def stat(self, url: Url) -> Stat:
        try:
            return _stat(await self._call("head_object", Bucket=url.host, Key=url.key))
        except OSError as error:
            if isinstance(self.fault(error), base.Missing | base.Unavailable):
                raise
        async with self.get(url, range(1)) as response:  # Only a GET says why it is refused.
            return response.stat

    async def list_page(self, bucket: str, prefix: str, token: str) -> tuple[list[str], str]:
        start = {"ContinuationToken": token} if token else {}
        page = await self._call("list_objects_v2", Bucket=bucket, Prefix=prefix, **start)
        keys = [entry["Key"] for entry in page.get("Contents", [])]
        return keys, page.get("NextContinuationToken", "")

    def fault(self, error: Exception) -> Fault:
        match cause := error.__cause__ if isinstance(error, OSError) and error.__cause__ else error:
            case exceptions.ClientError():
                code = cause.response["Error"].get("Code", "")
                if code in _BAD_CREDENTIALS:
                    return BadCredentials(code)
                status = cause.response["ResponseMetadata"]["HTTPStatusCode"]
                return base.fault_of_status(status, code if code.isalpha() else "")
            case exceptions.ParamValidationError() | UnicodeError():
                return Unreadable("it is not a valid bucket and key")
            case exceptions.NoCredentialsError():
                return BadCredentials(
                    "none were found. Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and "
                    "AWS_SECRET_ACCESS_KEY. For a public bucket, set FSSPEC_S3_ANON=true"
                )
            case exceptions.IncompleteReadError():
                return base.Unavailable("the connection was cut")
            case exceptions.ConnectionError() | exceptions.HTTPClientError():
                return network_fault(cause.kwargs.get("error") or cause)
            case exceptions.BotoCoreError() | ValueError():  # Such as an expired SSO login.
                return BadCredentials(f"{type(cause).__name__}. Check the AWS settings")
        return network_fault(error)

    async def _call(self, method: str, **arguments: str) -> Any:
        return await self._fs._call_s3(method, **arguments, **self._fs.req_kw)


def _stat(reply: dict[str, Any]) -> Stat:
    size = reply.get("ContentRange", "").rpartition("/")[2] or reply["ContentLength"]
    modified = reply.get("LastModified")
    return Stat(int(size), reply.get("ETag", ""), modified and modified.timestamp())
