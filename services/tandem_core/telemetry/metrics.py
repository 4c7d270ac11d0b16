"""A tier's Prometheus metrics."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from tandem_core.telemetry import tracing
from tandem_core.v1.errors_pb2 import ErrorCode

ERROR_CODES = tuple(name.removeprefix("ERROR_CODE_").lower() for name in ErrorCode.keys()[1:])
SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)
SHORT_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.25, 2.5, 5, 10)

# Returns a number, or one for each label value. Each scrape calls it, maybe on another thread.
Reading = Callable[[], float | Mapping[str, float]]
_Family = type[GaugeMetricFamily] | type[CounterMetricFamily]

prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]


@contextmanager
def counting(errors: prometheus.Counter) -> Iterator[None]:
    """Counts errors in the block by their code. A cancellation by the caller is not counted."""
    try:
        yield
    except Exception as error:
        if (code := tracing.code_of(error)) != tracing.CANCELLED:
            errors.labels(code).inc()
        raise


class Metrics:
    """Names get the prefix `tandem_<tier>_`. No label takes its values from a request."""

    def __init__(self, tier: str) -> None:
        self._prefix = f"tandem_{tier}_"
        self._readings: dict[str, tuple[_Family, str, Reading, str]] = {}
        self.registry = prometheus.CollectorRegistry()
        self.registry.register(self)
        prometheus.ProcessCollector(registry=self.registry)

    def counter(self, name: str, about: str, **label: Sequence[str]) -> prometheus.Counter:
        counter = prometheus.Counter(self._prefix + name, about, label, registry=self.registry)
        _start_series(counter, label)
        return counter

    def histogram(
        self, name: str, about: str, buckets: Sequence[float], **label: Sequence[str]
    ) -> prometheus.Histogram:
        histogram = prometheus.Histogram(
            self._prefix + name, about, label, buckets=buckets, registry=self.registry
        )
        _start_series(histogram, label)
        return histogram

    def gauge(self, name: str, about: str, read: Reading, label: str = "") -> None:
        self._readings[name] = GaugeMetricFamily, about, read, label

    def total(self, name: str, about: str, read: Reading, label: str = "") -> None:
        """Exports a count that the tier already keeps, as a Prometheus counter."""
        self._readings[name] = CounterMetricFamily, about, read, label

    def text(self) -> bytes:
        return prometheus.generate_latest(self.registry)

    def collect(self) -> Iterator[Metric]:
        for name, (kind, about, read, label) in list(self._readings.items()):
            family = kind(self._prefix + name, about, labels=[label] if label else [])
            values = read()
            if isinstance(values, Mapping):
                for label_value, value in values.items():
                    family.add_metric([label_value], value)
            else:
                family.add_metric([], values)
            yield family


def _start_series(
    metric: prometheus.Counter | prometheus.Histogram, label: Mapping[str, Sequence[str]]
) -> None:
    """Starts every series at zero. Otherwise PromQL's `increase` would miss the first event."""
    if label:
        for values in itertools.product(*label.values()):
            metric.labels(*values)
