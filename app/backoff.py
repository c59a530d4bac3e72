"""Exponential back-off with jitter, for every retry in sftpost."""

import random
from dataclasses import dataclass, field


@dataclass(slots=True)
class Backoff:
    """Delays in seconds, from `first`, each `factor` times the last, up to `cap`.

    Each delay is shortened by a random share of up to `jitter`, so that replicas which failed
    at the same moment do not retry at the same moment.
    """

    first: float
    cap: float
    factor: float = 2.0
    jitter: float = 0.5
    _last: float = field(default=0.0, init=False)

    def next_delay(self) -> float:
        self._last = min(self._last * self.factor or self.first, self.cap)
        return self._last * random.uniform(1 - self.jitter, 1)

    def reset(self) -> None:
        self._last = 0.0
