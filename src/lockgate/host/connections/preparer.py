"""Making a connection ready: connect, list, compare with the pin, and record a failure."""

import asyncio
import logging
import time
from dataclasses import dataclass

from msgspec.structs import replace

from lockgate.host.connections.connector import Connector
from lockgate.host.connections.health import HealthMonitor
from lockgate.host.connections.pooled import PooledConnection, capabilities
from lockgate.host.inventory import confinement, listing
from lockgate.host.inventory.inventory import Inventory
from lockgate.host.inventory.listing import LiveListing
from lockgate.host.inventory.server import Server
from lockgate.host.pins.comparison import Comparer
from lockgate.host.pins.writer import PinWriter
from lockgate.host.runtime import Runtime
from lockgate.host.signals import Signal
from lockgate.model.server import Failure
from lockgate.protocol.errors import (
    LockgateError,
    NeedsLogin,
    ServerError,
    StoreUnavailable,
    TrustError,
)
from lockgate.protocol.text import one_line
from lockgate.trust import definitions
from lockgate.upstream.remote import Throttled

log = logging.getLogger(__name__)

# A server that never stops announcing changes must neither starve its callers nor spin us.
_LISTINGS_IN_A_ROW = 3
_PAUSE_SECONDS = 0.1
_LISTING_ERRORS = ("listing_failed", "listing_too_long")


@dataclass(eq=False)
class Preparer:
    runtime: Runtime
    inventory: Inventory
    pins: PinWriter
    comparer: Comparer
    connector: Connector
    health: HealthMonitor

    def __post_init__(self) -> None:
        self.ready: Signal[[PooledConnection]] = Signal()
        self.listed: Signal[[Server, LiveListing]] = Signal()

    async def prepare(self, pooled: PooledConnection) -> None:
        """Connect if need be, and compare what is listed with the pin."""
        server = pooled.server
        try:
            if not pooled.connected:
                await self._open(pooled, legacy=pooled.slot.legacy)
                if pooled.slot.legacy and not await _lists_the_same(pooled):
                    pooled.connected = False
                    await pooled.connection.close()
                    await self._open(pooled, legacy=False)
            await self._compare(pooled)
        except LockgateError as error:
            self.connector.with_context(error, server)
            # Many servers do one thing at a time. A restart would cost them what they have open.
            at_work = pooled.digests and pooled.alive and pooled.connection.busy
            if not (error.code == "timeout" and at_work):
                await self.failed(pooled, error)
            raise
        except BaseException:
            pooled.retire()
            raise
        self.inventory.reset_breaker(server, pooled.owner)
        self.ready.emit(pooled)

    async def failed(self, pooled: PooledConnection, error: LockgateError) -> None:
        """Give up a connection, and hold the error against its server if that is at fault."""
        server = pooled.server
        # A server that can answer with an error still holds its state.
        answers = isinstance(error, Throttled) or error.code in _LISTING_ERRORS
        if not (answers and pooled.digests):
            pooled.retire()
        if isinstance(error, Throttled):
            seconds = min(error.seconds, self.runtime.limits.breaker_seconds)
            self.health.throttle(server, pooled.owner, seconds)
            return
        if pooled.outdated(self.runtime.limits) or isinstance(error, StoreUnavailable):
            return
        if pooled.digests and isinstance(error, ServerError) and error.interrupted:
            return  # It worked before. Whether the server is down, the next connection will tell.
        log.warning("%s: %s", one_line(server.name), one_line(str(error)))
        if error.code == "overloaded":
            return
        if isinstance(error, TrustError):
            await self.pins.drifted(server, error)
            return
        failure, retry_at = Failure.of(error), 0.0
        if not isinstance(error, NeedsLogin):
            retry_at = self.inventory.count_failure(server, pooled.owner, failure)
        await self.health.record(server, pooled.owner, failure, retry_at)

    async def _open(self, pooled: PooledConnection, *, legacy: bool) -> None:
        self._check_wanted(pooled)
        server = pooled.server
        tls, offered = server.pin.tls if server.pin else (), capabilities(server)
        pooled.connection = await self.connector.connect(
            server, pooled.owner, offered, tls, pooled, code=server.code, legacy=legacy
        )
        pooled.connected = True
        if pooled.confined:  # Its first call need not wait for this.
            self.runtime.spawn(_follow_files(pooled))

    async def _compare(self, pooled: PooledConnection) -> None:
        server = pooled.server
        for _ in range(_LISTINGS_IN_A_ROW):
            notices = pooled.notices
            live = await listing.read(pooled.connection, server.entry, patient=_has_tools(server))
            if pooled.slot.legacy and live.handshake.legacy and (known := server.handshake):
                live = replace(live, handshake=known)  # What is remembered is its newest era.
            self._check_wanted(pooled)
            pooled.digests = await self.comparer.compare(
                server, pooled.owner, live, pooled.own_user, first=not pooled.digests
            )
            if pooled.notices == notices:
                limits = self.runtime.limits
                seconds = listing.lifetime(live.ttl_ms, limits.recheck_seconds, limits)
                if _has_tools(server) and not live.tools:
                    seconds = 0  # It may still be starting, and may never say when it is done.
                pooled.fresh_until = time.monotonic() + max(seconds, limits.recheck_min_seconds)
                break
            await asyncio.sleep(_PAUSE_SECONDS)
        self.listed.emit(server, live)

    def _check_wanted(self, pooled: PooledConnection) -> None:
        if pooled.outdated(self.runtime.limits):
            problem = "The server's entry changed while it was being connected"
            raise ServerError("disconnected", problem).never_ran().disconnected()


async def _lists_the_same(pooled: PooledConnection) -> bool:
    """A pin holds one form of each definition, so a server whose eras differ is met as modern."""
    server, seen = pooled.server, pooled.server.seen.get(pooled.owner)
    if seen is None or not pooled.connection.handshake.legacy:
        return True
    live = await listing.read(pooled.connection, server.entry, patient=_has_tools(server))
    digests = definitions.digests(live.definitions, server.approved)
    unchanged = (key for key, it in server.approved.items() if seen.digests.get(key) == it.digest)
    return all(digests.get(key) == seen.digests[key] for key in unchanged)


async def _follow_files(pooled: PooledConnection) -> None:
    pooled.follow(await asyncio.to_thread(confinement.lone_files, pooled.server))


def _has_tools(server: Server) -> bool:
    return any(key.startswith("tool:") for key in server.approved)
