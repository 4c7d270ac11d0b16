"""What the gateway exports."""

from tandem_core.metrics import Metrics
from tandem_gateway.door import Door

ALL = Metrics("gateway")


def watch(door: Door) -> None:
    ALL.gauge("open_requests", "Requests that have not ended.", lambda: door.vitals.open_calls)
    door.vitals.metrics = ALL.text
