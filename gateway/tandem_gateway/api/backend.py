"""The objects behind both the HTTP API and the gRPC API."""

from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

from tandem_core.v1.gateway_pb2 import Completion, DescribeModelResponse
from tandem_gateway.admission import AdmissionController
from tandem_gateway.auth import ApiKeys, Tenant
from tandem_gateway.chat import Chat
from tandem_gateway.media.files import FileStore
from tandem_gateway.media.items import ReadSource
from tandem_gateway.media.urls.reader import UrlReader
from tandem_gateway.state import State


@dataclass(frozen=True, slots=True)
class Backend:
    chat: Chat
    admission: AdmissionController
    keys: ApiKeys
    urls: UrlReader
    state: State

    @property
    def files(self) -> FileStore:
        return self.state.files

    def describe(self) -> DescribeModelResponse:
        """Raises unless the gateway is ready for new requests."""
        self.admission.health.check_not_draining()
        described = self.chat.describe()
        self.state.check_other_processes()
        return described

    def resolve(
        self, completion: Completion, tenant: Tenant, read_upload: ReadSource
    ) -> AbstractAsyncContextManager[ReadSource]:
        """Replaces the cache salt and the URLs, and yields a reader for the request's files.

        It changes `completion` in place, because a copy would duplicate all inline media.
        """
        completion.cache_salt = tenant.private_salt(completion.cache_salt)
        return self.urls.resolve(completion, self.files, read_upload, tenant.label)
