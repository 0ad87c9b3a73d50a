"""Recording a server's health.

- A failure to connect is recorded at once. Failed calls are recorded after several in a row.
- Failed calls never open the breaker: one caller's arguments must not turn a server off for all.
- A server that asks for a pause is not failing.
"""

import contextlib
import time
from collections import Counter
from dataclasses import dataclass

from lockgate.host.inventory.inventory import Inventory
from lockgate.host.inventory.records import HEALTH, Health
from lockgate.host.inventory.server import Server
from lockgate.host.runtime import Runtime
from lockgate.model.server import Failure
from lockgate.protocol.errors import ServerError, StoreUnavailable
from lockgate.upstream.remote import Throttled

# These do not depend on the request.
_SERVER_FAULTS = frozenset(
    {"timeout", "disconnected", "server_exited", "http_error", "bad_response"}
    | {"connect_failed", "tls_failed", "proxy_failed", "credentials_rejected", "needs_login"}
)


@dataclass(eq=False)
class HealthMonitor:
    runtime: Runtime
    inventory: Inventory

    def __post_init__(self) -> None:
        self._failed_calls = Counter[tuple[str, str]]()  # In a row, by server key and owner.
        self._throttled_until: dict[tuple[str, str], float] = {}

    async def record(
        self, server: Server, owner: str, failure: Failure, retry_at: float = 0
    ) -> None:
        self.inventory.note_health(server, owner, health := Health(failure, time.time(), retry_at))
        with contextlib.suppress(StoreUnavailable):
            await self.runtime.store.put(HEALTH, f"{server.key}/{owner}", health)

    async def call_failed(self, server: Server, owner: str, error: ServerError) -> None:
        if error.code not in _SERVER_FAULTS or isinstance(error, Throttled):
            return
        self._failed_calls[server.key, owner] += 1
        count = self._failed_calls[server.key, owner]
        # A timeout has taken minutes already, and a command such as `lockgate call` sees only one.
        failing = count >= self.runtime.limits.breaker_failures or error.code == "timeout"
        if failing and owner not in server.health:
            await self.record(server, owner, Failure.of(error))

    async def call_answered(self, server: Server, owner: str) -> None:
        self._failed_calls.pop((server.key, owner), None)
        if owner in server.health and owner not in server.breakers:
            self.inventory.note_health(server, owner, None)
            with contextlib.suppress(StoreUnavailable):
                await self.runtime.store.delete(HEALTH, f"{server.key}/{owner}")

    def throttle(self, server: Server, owner: str, seconds: float) -> None:
        self._throttled_until[server.key, owner] = time.monotonic() + seconds

    def check_throttled(self, server: Server, owner: str) -> None:
        """Refuse to connect for as long as the server has asked."""
        place = server.key, owner
        if (seconds := self._throttled_until.get(place, 0) - time.monotonic()) > 0:
            raise Throttled.of("The server answered HTTP 429", seconds, "admit", server.endpoint)
        self._throttled_until.pop(place, None)
