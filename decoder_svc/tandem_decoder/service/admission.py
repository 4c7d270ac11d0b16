"""The decoder's limits on requests that have no first token yet."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tandem_core import contract
from tandem_core.runtime.admission import AdmissionLimit
from tandem_core.runtime.fairness import Owner
from tandem_core.v1.decoder_pb2 import GenerateRequest
from tandem_decoder.worker.limits import Limits


class QueueLimits:
    """The choices of a request share their prompt, so together they count once."""

    def __init__(self, limits: Limits) -> None:
        self.requests = AdmissionLimit(
            limits.queued_requests, "requests queued", "--max-queued-requests"
        )
        self.tokens = AdmissionLimit(
            limits.queued_tokens, "prompt tokens queued", "--max-queued-tokens"
        )
        self._choices: Counter[object] = Counter()
        self._counted: dict[object, ExitStack] = {}

    @contextmanager
    def holding(self, message: GenerateRequest) -> Iterator[None]:
        """Raises Overloaded if the request does not fit."""
        # A gateway sends a request's other choices only after a replica has admitted the first.
        is_admitted = message.is_admitted and not message.is_resumed
        key = Owner(message.tenant, message.request_id) if is_admitted else object()
        if key not in self._counted:
            self._counted[key] = self._count(message)
        self._choices[key] += 1
        try:
            yield
        finally:
            self._choices[key] -= 1
            if not self._choices[key]:
                del self._choices[key]
                self._counted.pop(key).close()

    def _count(self, message: GenerateRequest) -> ExitStack:
        costs = {self.requests: 1, self.tokens: contract.length_of(message.prompt)}
        claims = {"is_admitted": message.is_admitted, "is_resumed": message.is_resumed}
        with ExitStack() as counted:
            for limit, cost in costs.items():
                counted.enter_context(limit.holding(cost, tenant=message.tenant, **claims))
            return counted.pop_all()
