"""A Prometheus counter for the request path."""

from collections.abc import Iterable
from typing import Any, Self
from weakref import WeakValueDictionary

import prometheus_client


class Counter(prometheus_client.Counter):
    """Adds up in a plain number, which it hands over when it is scraped.

    The library's own `inc` makes three calls and takes a lock, and a request counts a dozen things.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._unscraped: float = 0
        self._series: WeakValueDictionary[int, Counter] = WeakValueDictionary({id(self): self})
        super().__init__(*arguments, **options)

    def inc(self, amount: float = 1, exemplar: dict[str, str] | None = None) -> None:
        self._unscraped += amount

    def labels(self, *values: Any, **named: Any) -> Self:
        child = super().labels(*values, **named)
        self._series[id(child)] = child
        return child

    def collect(self) -> Iterable[prometheus_client.Metric]:
        # `valuerefs` is a copy, so a thread may add a series meanwhile.
        for reference in self._series.valuerefs():
            if (series := reference()) and (amount := series._unscraped) > 0:
                series._unscraped -= amount
                prometheus_client.Counter.inc(series, amount)
        return super().collect()
