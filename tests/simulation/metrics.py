"""The product's metrics, made on first use, as making all 70 takes longer than many a schedule."""

from collections import defaultdict
from functools import cached_property, partial

from app.metrics import Metrics


class LazyMetrics(Metrics):
    """Each series is the real one, once the product has touched it."""

    def __init__(self):
        super().__init__()
        self._declared = defaultdict(list)  # by name

    def series(self, cls, name, text, **labels):
        series = _LazySeries(partial(super().series, cls, name, text, **labels), labels)
        self._declared[name].append(series)
        return series

    def total(self, name, **labels):
        """The sum of the counters or gauges that have this name and these labels."""
        declared = self._declared.get(name.removesuffix("_total"))
        assert declared, f"no series {name}"
        used = {s.real for s in declared if s.is_used and labels.items() <= s.labels.items()}
        return sum(sample.value for real in used for sample in real.collect()[0].samples)


class _LazySeries:
    is_used = False

    def __init__(self, make, labels):
        self._make, self.labels = make, labels

    @cached_property
    def real(self):
        self.is_used = True
        return self._make()

    def __getattr__(self, name):
        setattr(self, name, method := getattr(self.real, name))
        return method
