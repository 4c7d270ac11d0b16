"""The objects behind both the HTTP API and the gRPC API."""

from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

from tandem_core.v1.gateway_pb2 import Completion
from tandem_gateway.admission import AdmissionController
from tandem_gateway.auth import ApiKeys, Tenant
from tandem_gateway.chat import Chat
from tandem_gateway.media.files import FileStore
from tandem_gateway.media.items import ReadSource
from tandem_gateway.media.urls.reader import UrlReader


@dataclass(frozen=True, slots=True)
class Backend:
    chat: Chat
    admission: AdmissionController
    keys: ApiKeys
    files: FileStore
    urls: UrlReader
    started_at: float

    def resolve(
        self, completion: Completion, tenant: Tenant, read_upload: ReadSource
    ) -> AbstractAsyncContextManager[ReadSource]:
        """Replaces the cache salt and the URLs, and yields a reader for the request's files.

        It changes `completion` in place, because a copy would duplicate all inline media.
        """
        completion.cache_salt = tenant.private_salt(completion.cache_salt)
        return self.urls.resolve(completion, self.files, read_upload)
