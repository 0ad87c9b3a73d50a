"""Rate limits as token buckets: "10/minute" allows ten at once, then one every six seconds."""

import functools
from collections.abc import Iterable

_PERIODS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400}
_FIRST_SWEEP = 1024


class Limiter:
    """Holds only buckets that are not full, so its size follows the recent callers."""

    def __init__(self) -> None:
        self._buckets: dict[tuple[str, str], tuple[float, float]] = {}  # Tokens, and as of when.
        self._sweep_at = _FIRST_SWEEP

    def take(self, limits: Iterable[tuple[str, str]], now: float) -> float:
        """Take from every (key, rate) bucket and return 0, or from none and return the wait."""
        levels = {bucket: self._tokens(bucket, now) for bucket in limits}
        wait = 0.0
        for (_, rate), tokens in levels.items():
            wait = max(wait, (1 - tokens) / _parse(rate)[1])
        if wait > 1e-6:  # Rounding must not refuse a caller who waited as long as they were told.
            return wait
        for bucket, tokens in levels.items():
            self._buckets[bucket] = tokens - 1, now
        if len(self._buckets) > self._sweep_at:
            self._sweep(now)
        return 0

    def _tokens(self, bucket: tuple[str, str], now: float) -> float:
        size, per_second = _parse(bucket[1])
        tokens, then = self._buckets.get(bucket, (size, now))
        return min(size, tokens + max(0, now - then) * per_second)

    def _sweep(self, now: float) -> None:
        self._buckets = {
            bucket: state
            for bucket, state in self._buckets.items()
            if self._tokens(bucket, now) < _parse(bucket[1])[0]
        }
        self._sweep_at = max(_FIRST_SWEEP, 2 * len(self._buckets))


@functools.lru_cache(maxsize=1024)
def _parse(rate: str) -> tuple[int, float]:
    """A bucket's size, and the tokens that it gains in a second."""
    count, _, period = rate.strip().partition("/")
    return int(count), int(count) / _PERIODS[period]
