"""Comparing approved remote servers with their pins while nobody calls them.

1. Replicas take turns through the store, so a server is listed once a period by the whole fleet.
2. A check is an ordinary listing: what differs is held on every replica, and nothing is called.
3. A server that each user signs in to is listed over a connection that is open anyway, or else
   with the operator's own sign-in. No connection is opened, or kept open, in a user's name.
"""

import asyncio
import contextlib
import time
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from lockgate.config.limits import DAY
from lockgate.host.connections.pool import Pool
from lockgate.host.connections.pooled import PooledConnection
from lockgate.host.inventory.inventory import Inventory
from lockgate.host.inventory.server import Server
from lockgate.host.runtime import Runtime
from lockgate.model.caller import LOCAL_USER, Caller
from lockgate.model.server import Failure
from lockgate.protocol.errors import LockgateError, StoreUnavailable, TrustError
from lockgate.store import Table, Tx

_TICK_SECONDS = 0.25
_AT_ONCE = 8  # In one process.
_USERS_TRIED = 3
_KEPT_SECONDS = 30 * DAY


class LastCheck(Struct, frozen=True):
    """When a server was last checked in the background, and what was found."""

    time: float
    # held: some definitions differ. changed: its TLS key or signature does. failed: not reached.
    result: Literal["ok", "held", "changed", "failed"]
    held: tuple[str, ...] = ()
    failure: Failure | None = None


# Both by `place`.
CHECKS = Table("last_check", LastCheck)
_BEGUN = Table("check_begun", float)


def place(server: Server) -> str:
    """A check says nothing of an entry that has since been pointed elsewhere."""
    return f"{server.key}/{server.launch}"


def is_checked(server: Server) -> bool:
    return server.usable and bool(server.entry.url)


@dataclass(eq=False)
class Rechecks:
    runtime: Runtime
    inventory: Inventory
    pool: Pool

    def __post_init__(self) -> None:
        self._begun: dict[Server, float] = {}  # By any replica, as last read.
        self._running: dict[Server, asyncio.Task[None]] = {}

    def start(self) -> None:
        self.inventory.view_changed.connect(self._doubt_older_listings)
        self.runtime.background.repeat(_TICK_SECONDS, self._start_due)

    async def can_check(self, server: Server) -> bool:
        """Whether this process has what a listing takes."""
        if not is_checked(server):
            return False
        if not server.entry.per_user or await self._users_connection(server):
            return True
        return await self.runtime.logins.signed_in(server.located(), LOCAL_USER)

    async def check(self, server: Server, *, fresh: bool = True) -> LastCheck:
        """Check a server that `can_check` now, and store the result."""
        try:
            if pooled := await self._users_connection(server):
                await self.pool.list_again(pooled)
            else:
                await self.pool.get(server, Caller(), recheck=fresh)
        except LockgateError as error:
            return await self.note(server, error)
        return await self.note(server, None)

    async def note(self, server: Server, error: LockgateError | None) -> LastCheck:
        """Store how a listing ended just now."""
        if error:
            failure = Failure.of(error).redacted()
            changed = isinstance(error, TrustError)
            found = LastCheck(time.time(), "changed" if changed else "failed", failure=failure)
        else:
            held = tuple(sorted(server.held()))
            found = LastCheck(time.time(), "held" if held else "ok", held)
        expires = found.time + self.runtime.limits.background_check_seconds + _KEPT_SECONDS
        await self.runtime.store.put(CHECKS, place(server), found, expires=expires)
        return found

    async def _users_connection(self, server: Server) -> PooledConnection | None:
        """The one that was used last, of those that still have a token."""
        theirs = [it for it in self.pool.connections.values() if it.server is server and it.owner]
        for it in sorted(theirs, key=lambda it: -it.used)[:_USERS_TRIED]:
            works = not server.entry.exchanges_tokens or await self._gets_token(server, it.owner)
            if works and it.alive and not it.retired:
                return it
        return None

    async def _gets_token(self, server: Server, user: str) -> bool:
        """Asked first, so that a token that has run out is not held against the server."""
        with contextlib.suppress(LockgateError):
            return bool(await self.runtime.exchanges.token(server.located(), user))
        return False

    def _doubt_older_listings(self) -> None:
        """What one replica holds, another's connection must list again before it calls it."""
        for pooled in self.pool.connections.values():
            server = pooled.server
            if not ((seen := server.seen.get(pooled.owner)) and seen.held and server.entry.url):
                continue
            for key in seen.held.keys() & server.approved.keys():
                pinned = server.approved[key]
                if pinned.covers(pooled.digests.get(key)) and not pinned.covers(seen.digests[key]):
                    pooled.fresh_until = 0

    def _start_due(self) -> None:
        self._running = {server: it for server, it in self._running.items() if not it.done()}
        self._begun = {s: self._begun.get(s, 0) for s in self.inventory.values() if is_checked(s)}
        due = [server for server, begun in self._begun.items() if self._is_due(begun)]
        # The longest overdue first, so that servers that hang cannot starve the rest.
        for server in sorted(due, key=self._begun.__getitem__):
            if server not in self._running and len(self._running) < _AT_ONCE:
                self._running[server] = self.runtime.spawn(self._take_turn(server))

    def _is_due(self, begun: float) -> bool:
        # A time far ahead was written by a clock that was wrong.
        return abs(time.time() - begun) >= self.runtime.limits.background_check_seconds

    async def _take_turn(self, server: Server) -> None:
        store, key = self.runtime.store, place(server)

        def claim(tx: Tx) -> tuple[float, bool]:
            if not self._is_due(begun := tx.get(_BEGUN, key) or 0):
                return begun, False
            now, period = time.time(), self.runtime.limits.background_check_seconds
            tx.put(_BEGUN, key, now, expires=now + period)
            return now, True

        # At a start, the listing that opens the connection is the check.
        fresh = self._begun.get(server, 0) > 0
        with contextlib.suppress(StoreUnavailable):
            if not await self.can_check(server):  # The turn is left to another replica.
                self._begun[server] = time.time()
                return
            self._begun[server], mine = await store.write(claim)
            if mine:
                await self.check(server, fresh=fresh)
