"""What both fronts do with a request before it is answered."""

from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

from tandem_core.v1.gateway_pb2 import Completion
from tandem_gateway.auth import Keys, Tenant
from tandem_gateway.media.files import Files
from tandem_gateway.media.items import ReadSource
from tandem_gateway.media.urls.reader import UrlReader


@dataclass(frozen=True, slots=True)
class Intake:
    keys: Keys
    files: Files
    urls: UrlReader

    def taking(
        self, completion: Completion, tenant: Tenant, ask_client: ReadSource
    ) -> AbstractAsyncContextManager[ReadSource]:
        """Gives the request its tenant's caches, and yields what reads any of its sources."""
        tenant.scope(completion)
        return self.urls.reading(completion, self.files, ask_client)
