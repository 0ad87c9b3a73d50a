"""Legacy clients' sessions over HTTP. They live in the store, so any replica can serve any of them.

- A session is visible only to the caller who opened it. To anyone else it does not exist.
- A cached session costs a request nothing, and keeps working while the database is unavailable.
- A replica that holds its limit of sessions ends the idlest one of whoever has the most.
"""

import contextlib
import secrets
import time
from collections import Counter, OrderedDict
from collections.abc import Callable

from msgspec import Struct, convert
from msgspec.structs import asdict, replace

from lockgate.gateway.common import refusal
from lockgate.gateway.dialect import Session
from lockgate.gateway.legacy import Pending
from lockgate.host.core import Core
from lockgate.model.caller import Caller
from lockgate.protocol.errors import RpcError, StoreUnavailable
from lockgate.protocol.wire import Json
from lockgate.store import RESYNC, Table, Tx

SESSIONS = Table("session", Session)
_CHANGED = "session_changed"
_MESSAGE = "session_message"
# Of the idle time. Renewing on every request would be a write on every request.
_RENEW_BELOW = 0.75


class _Changed(Struct):
    id: str
    expires: float | None = None  # None: it has ended.


class _Relayed(Struct):
    id: str
    message: Json


class Sessions:
    def __init__(self, core: Core, on_change: Callable[[str | None], None]) -> None:
        """`on_change` gets the id of a session that changed or ended, or None if any may have."""
        self.pending = Pending()
        self._core = core
        self._store = core.store
        self._on_change = on_change
        self._cache: OrderedDict[str, Session] = OrderedDict()
        self._changes = 0
        self._opened: OrderedDict[str, tuple[str, float]] = OrderedDict()  # Idlest first.
        self._counts: Counter[str] = Counter()
        callbacks = {_CHANGED: self._changed, _MESSAGE: self._relayed, RESYNC: self._resync}
        self.close = self._store.subscribe_all(callbacks)

    async def open(self, caller: Caller, wanted: Session) -> Session:
        id = secrets.token_urlsafe(24)
        session = replace(wanted, id=id, caller=caller.id, expires=self._expiry())
        await self._store.put(SESSIONS, id, session, expires=session.expires)
        self._remember(session)
        self._opened[id] = (caller.id, session.expires)
        self._counts[caller.id] += 1
        if surplus := self._surplus():
            await self.end(surplus)
        return session

    async def find(self, caller: Caller, id: str) -> Session:
        """The caller's session, kept alive by being asked for."""
        now = time.time()
        session = self._cache.get(id)
        if session is None or session.expires <= now:
            changes = self._changes
            session = await self._store.get(SESSIONS, id) if id.isascii() else None
            if session and changes == self._changes:
                self._remember(session)
        if session is None or session.caller != caller.id:
            raise _unknown()
        if session.expires - now < _RENEW_BELOW * self._core.config.limits.session_idle_seconds:
            with contextlib.suppress(StoreUnavailable):
                return await self.amend(id, lambda it: it)
        return session

    async def amend(self, id: str, change: Callable[[Session], Session]) -> Session:
        expires = self._expiry()

        def work(tx: Tx) -> Session | None:
            if session := tx.get(SESSIONS, id):
                session = replace(change(session), expires=expires)
                tx.put(SESSIONS, id, session, expires=expires)
            tx.publish(_CHANGED, asdict(_Changed(id, expires if session else None)))
            return session

        if session := await self._store.write(work):
            return session
        raise _unknown()

    async def end(self, id: str) -> None:
        def work(tx: Tx) -> None:
            tx.delete(SESSIONS, id)
            tx.publish(_CHANGED, asdict(_Changed(id)))

        await self._store.write(work)

    async def deliver(self, id: str, message: Json) -> None:
        """Take an answer or a cancellation to the replica that holds its request."""
        if not self.pending.receive(id, message):
            await self._store.publish(_MESSAGE, asdict(_Relayed(id, message)))

    def _relayed(self, event: Json) -> None:
        relayed = convert(event, _Relayed)
        self.pending.receive(relayed.id, relayed.message)

    def _changed(self, event: Json) -> None:
        changed = convert(event, _Changed)
        id, expires = changed.id, changed.expires
        self._changes += 1
        self._cache.pop(id, None)
        if expires is None:
            self._forget(id)
            self.pending.end(id)
        elif id in self._opened:
            self._opened[id] = (self._opened.pop(id)[0], expires)
        self._on_change(id)

    def _resync(self, _event: Json) -> None:
        self._changes += 1
        self._cache.clear()
        self._on_change(None)

    def _remember(self, session: Session) -> None:
        self._cache[session.id] = session
        while self._cache and (
            len(self._cache) > self._core.config.limits.sessions
            or next(iter(self._cache.values())).expires <= time.time()
        ):
            self._cache.popitem(last=False)

    def _forget(self, id: str) -> None:
        if id in self._opened:
            caller, _ = self._opened.pop(id)
            self._counts[caller] -= 1
            if not self._counts[caller]:
                del self._counts[caller]

    def _surplus(self) -> str | None:
        while self._opened and next(iter(self._opened.values()))[1] <= time.time():
            self._forget(next(iter(self._opened)))
        if len(self._opened) <= self._core.config.limits.sessions:
            return None
        [(busiest, _)] = self._counts.most_common(1)
        id = next(id for id, (caller, _) in self._opened.items() if caller == busiest)
        self._forget(id)
        return id

    def _expiry(self) -> float:
        return time.time() + self._core.config.limits.session_idle_seconds


def _unknown() -> RpcError:
    return refusal(404, "session_unknown", "The session has ended. Send initialize again.")
