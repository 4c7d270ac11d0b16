"""What both fronts do with a request before it is answered."""

from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

from tandem_core.v1.gateway_pb2 import Completion
from tandem_gateway.files import Files
from tandem_gateway.keys import Keys, Tenant
from tandem_gateway.offer import ReadSource
from tandem_gateway.urls.reader import UrlReader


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
