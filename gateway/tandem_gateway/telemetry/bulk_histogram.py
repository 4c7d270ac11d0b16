"""A Prometheus histogram that is cheap enough to observe every token."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence

from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString


class BulkHistogram:
    """prometheus_client's histogram takes one value a call, and two locks for each value.

    This one has no lock, so only the event loop may call `observe`.
    """

    def __init__(self, name: str, about: str, buckets: Sequence[float]) -> None:
        self._name, self._about = name, about
        self._bounds = [*map(float, buckets), math.inf]
        self._counts = [0] * len(self._bounds)
        self._sum = 0.0

    def observe(self, value: float, times: int) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += times
        self._sum += value * times

    def collect(self) -> Iterator[Metric]:
        labels = map(floatToGoString, self._bounds)
        buckets = list(zip(labels, itertools.accumulate(self._counts), strict=True))
        yield HistogramMetricFamily(self._name, self._about, buckets, self._sum)
