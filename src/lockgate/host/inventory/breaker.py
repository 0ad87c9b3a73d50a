"""The breaker: some failures in a row, then a cooldown, then one trial."""

from msgspec import Struct

from lockgate.config.limits import Limits
from lockgate.model.server import Failure


class Breaker(Struct):
    """For one server and owner, in this process: other replicas may have a better network."""

    failure: Failure
    failures: int = 0
    failed_at: float = 0
    until: float = 0  # The end of the cooldown. It stays set until a trial succeeds.

    def failed(self, failure: Failure, now: float, limits: Limits) -> None:
        self.failure, self.failed_at = failure, now
        self.failures += 1
        if self.failures >= limits.breaker_failures:
            self.until = now + limits.breaker_seconds

    def cooling(self, now: float) -> bool:
        return now < self.until

    def due(self, now: float, limits: Limits) -> bool:
        """Whether it is time for an automatic retry."""
        return now >= (self.until or self.failed_at + limits.retry_seconds)
