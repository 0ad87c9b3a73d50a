"""Each server's list of resources. It is data, so it is cached and never pinned.

For a local server that is not running, its last list is served. A slow server is waited for
only briefly. A private list is kept for the user who got it.
"""

import asyncio
import contextlib
import time
from dataclasses import dataclass, field

from msgspec.structs import replace

from lockgate.host.connections.pool import Pool
from lockgate.host.connections.pooled import Slot
from lockgate.host.inventory import listing
from lockgate.host.inventory.inventory import Inventory
from lockgate.host.inventory.records import RESOURCES, SEEN, ResourceList
from lockgate.host.inventory.server import Server
from lockgate.host.runtime import Runtime
from lockgate.host.signals import Signal
from lockgate.model.caller import Caller
from lockgate.protocol.errors import LockgateError, StoreUnavailable
from lockgate.protocol.wire import Json
from lockgate.store import Tx
from lockgate.trust.resource_text import screened, too_many
from lockgate.upstream.connection import Listing


@dataclass
class _List:
    items: dict[str, Json] | None = None  # By URI. None until something is known.
    until: float = 0
    connection_id: str = ""  # The connection that listed it.
    notices: int = 0
    used: float = field(default_factory=time.monotonic)
    fetching: asyncio.Task[None] | None = None
    deadline: float = 0  # When to stop waiting for that.
    missed: bool = False  # Whether somebody was answered without it.


@dataclass(eq=False)
class ResourceLists:
    runtime: Runtime
    inventory: Inventory
    pool: Pool

    def __post_init__(self) -> None:
        self.changed: Signal[[Server, Slot]] = Signal()
        self._lists: dict[tuple[str, str], _List] = {}  # By server key and user.

    async def of(self, server: Server, caller: Caller, *, fresh: bool) -> dict[str, Json]:
        if not server.offers("resources"):
            return {}
        limits = self.runtime.limits
        kept = self._lists.get((server.key, caller.who)) or await self._stored(server, caller.who)
        kept.used = now = time.monotonic()
        pooled = self.pool.running(server, caller)
        if kept.items is not None:
            current = pooled is not None and pooled.id == kept.connection_id and now < kept.until
            if current or not fresh or (server.entry.command and pooled is None):
                return kept.items
        if kept.fetching is None or kept.fetching.done():
            kept.fetching = self.runtime.spawn(self._fetch(server, caller, kept))
            kept.missed = False
            wait = limits.handshake_seconds if kept.items is None else limits.listing_wait_seconds
            failing = server.credential_owner(caller.user) in server.health
            kept.deadline = now if failing else now + wait
        await asyncio.wait([kept.fetching], timeout=max(0, kept.deadline - now))
        kept.missed = not kept.fetching.done()
        return kept.items or {}

    async def note_withheld(self, server: Server, user: str, reasons: dict[str, str]) -> None:
        """Keep, for `status`, why resources are not listed as the server lists them."""
        if (seen := server.seen_by(user)) is None or server.embedded:
            return
        others = {key: why for key, why in seen.broken.items() if not key.startswith("resource:")}
        if (now := replace(seen, broken=others | reasons)) != seen:
            owner = server.credential_owner(user)
            self.inventory.note_listing(server, owner, now)
            with contextlib.suppress(StoreUnavailable):
                await self.runtime.store.put(SEEN, f"{server.key}/{owner}{server.profile}", now)

    def outdate(self, server: Server) -> None:
        for (key, _), kept in self._lists.items():
            if key == server.key:
                kept.until = 0
                kept.notices += 1

    def expire(self) -> None:
        oldest = time.monotonic() - self.runtime.limits.connection_idle_seconds
        self._lists = {place: kept for place, kept in self._lists.items() if kept.used > oldest}

    def clear(self) -> None:
        self._lists = {}

    async def _stored(self, server: Server, user: str) -> _List:
        kept, public = _List(), f"{server.key}/"
        with contextlib.suppress(StoreUnavailable):
            stored = await self.runtime.store.read(
                lambda tx: tx.get(RESOURCES, public + user) or tx.get(RESOURCES, public)
            )
            kept.items = screened(stored.items, server.state == "trusted")[0] if stored else None
        return self._lists.setdefault((server.key, user), kept)

    async def _fetch(self, server: Server, caller: Caller, kept: _List) -> None:
        limits, notices = self.runtime.limits, kept.notices
        try:
            pooled = await self.pool.get(server, caller)
        except LockgateError:
            return  # The other servers' resources are served without these.
        reasons: dict[str, str] = {}
        try:
            answer = await listing.listed(pooled.connection, "resources/list")
        except LockgateError as error:
            if error.code != "listing_too_long":
                return
            answer, reasons = Listing([]), too_many(error)
        items, tripped = screened(answer.items, server.state == "trusted")
        await self.note_withheld(server, caller.user, reasons | tripped)
        before, kept.items, kept.connection_id = kept.items, items, pooled.id
        if notices == kept.notices:
            seconds = listing.lifetime(answer.ttl_ms, limits.recheck_min_seconds, limits)
            kept.until = time.monotonic() + seconds
        if kept.items == before:
            return
        if kept.missed:
            self.changed.emit(server, pooled.slot)
        public = answer.public and not server.entry.per_user

        def write(tx: Tx) -> None:
            tx.delete(RESOURCES, f"{server.key}/{caller.who if public else ''}")
            key = f"{server.key}/{'' if public else caller.who}"
            tx.put(RESOURCES, key, ResourceList(answer.items))

        with contextlib.suppress(StoreUnavailable):
            await self.runtime.store.write(write)
