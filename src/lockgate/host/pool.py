"""The connections.

1. Only a usable server is connected to, and a link is handed out only once what it lists has
   been compared with the pin, recently enough.
2. Callers share a link, unless credentials are per user or a legacy server may ask questions.
3. A link that is replaced finishes its calls first.
"""

import asyncio
import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from lockgate.config.schema import Rules
from lockgate.host import listing, pins
from lockgate.host.breaker import Breaker
from lockgate.host.link import Link, capabilities, recipe
from lockgate.host.records import HEALTH, Health
from lockgate.host.server import Server
from lockgate.model.caller import OWNER
from lockgate.model.server import Failure, Target
from lockgate.policy import scopes
from lockgate.protocol.errors import (
    LockgateError,
    NeedsLogin,
    ServerError,
    StoreUnavailable,
    TrustError,
)
from lockgate.protocol.text import command, one_line
from lockgate.protocol.wire import Json
from lockgate.upstream import Connection

if TYPE_CHECKING:
    from lockgate.host.core import Core

log = logging.getLogger(__name__)

# A server that never stops announcing changes must neither starve its callers nor spin us.
_LISTINGS_IN_A_ROW = 3
_PAUSE_SECONDS = 0.1
_RETRY = "retry"


class Pool:
    def __init__(self, core: "Core") -> None:
        self.links: dict[tuple[str, str], Link] = {}  # By server key and slot.
        self.embedded: dict[str, Connection] = {}  # By server key.
        self._core = core
        self._retired: set[Link] = set()

    @property
    def busy(self) -> bool:
        everyone = (*self.links.values(), *self._retired)
        return any(link.alive and link.connection.busy for link in everyone)

    def subscribe(self) -> list[Callable[[], None]]:
        store = self._core.store
        return [
            store.subscribe(_RETRY, self._reset),
            store.subscribe("login", self._signed_in_or_out),
        ]

    def slot(self, server: Server, user: str) -> str:
        entry = server.declared.entry
        if entry.per_user:
            return user
        if user == OWNER or not entry.may_ask:
            return ""
        return "" if (known := server.handshake) and not known.legacy else user

    def running(self, server: Server, user: str) -> Link | None:
        link = self.links.get((server.key, self.slot(server, user)))
        return link if link and link.alive else None

    def by_id(self, id: str) -> Link | None:
        everyone = (*self.links.values(), *self._retired)
        return next((link for link in everyone if link.id == id and link.alive), None)

    async def get(self, server: Server, user: str, *, recheck: bool = False) -> Link:
        """This user's link to a server. Raises LockgateError; nothing of theirs has been sent."""
        if not server.usable:
            raise server.refusal()
        place = server.key, self.slot(server, user)
        link = self.links.get(place)
        if link and link.connected and not link.connection.alive:
            self.retire(link)
            link = None
        if link is None:
            link = self._add(server, place[1])
        link.used = now = time.monotonic()
        if recheck or now >= link.fresh_until:
            worked = bool(link.digests)
            try:
                # Shielded: one caller's giving up must not undo a start that others wait for.
                await asyncio.shield(self._prepare(link))
            except ServerError as error:
                if not (error.interrupted and (worked or link.recipe != recipe(server))):
                    raise
                return await self.get(server, user)
            if not server.usable:
                raise server.refusal()
        return link

    async def retry(self, server: Server, user: str = OWNER) -> None:
        """End the breaker's cooldown in every process, and try the server now."""
        await self._core.store.publish(_RETRY, {"server": server.key})
        await self.get(server, user, recheck=True)

    async def recheck(self, servers: Iterable[Server], user: str) -> None:
        """Compare remote and running servers with their pins. One that fails delays nobody long."""
        awake = (s for s in servers if s.usable and (s.entry.url or self.running(s, user)))
        tasks = {self._core.spawn(self.get(s, user, recheck=True)): s for s in awake}
        if healthy := [task for task, s in tasks.items() if s.owner(user) not in s.breakers]:
            await asyncio.wait(healthy, timeout=self._core.config.limits.handshake_seconds)

    def warm(self, server: Server, user: str) -> None:
        """Connect, or compare again if that is due, in the background."""
        self._core.spawn(self.get(server, user))

    async def connect(
        self,
        server: Server,
        owner: str,
        capabilities: Json,
        tls: tuple[str, ...],
        link: Link | None = None,
    ) -> Connection:
        """A new connection, whatever the server's trust state."""
        if embedded := self.embedded.get(server.key):
            return embedded
        core, first = self._core, server.located()
        launch = server.launch

        def target() -> Target:
            # Newer secrets go only where the older ones went.
            return server.target if server.target and server.launch == launch else first

        same = server.pin is not None and server.pin.launch == launch
        # A start that timed out may have been a download, so the next gets a first start's time.
        slow = (health := server.health.get(owner)) and health.failure.code == "timeout"
        known = server.handshake if same and not slow else None
        return await Connection.open(
            first,
            net=core.net,
            credentials=core.logins.credentials(
                target, owner, lambda: scopes.needed(server.entry, server.pin)
            ),
            limits=core.config.limits,
            capabilities=capabilities,
            listener=link,
            known=known,
            pins=tls,
            written=first.declared.scope not in ("domain", "registry") or first.declared.inside,
            trace=functools.partial(core.traced, server.name) if core.trace else None,
        )

    def placed(self, error: LockgateError, server: Server) -> LockgateError:
        """An error on the way in, with its stage and endpoint and without secrets."""
        error.stage = error.stage or ("verify" if isinstance(error, TrustError) else "handshake")
        error.endpoint = self._core.masker.text(error.endpoint or server.endpoint)
        error.message = self._core.masker.text(error.message)
        if isinstance(error, ServerError):
            error.never_ran()
        return error

    def retire(self, link: Link) -> None:
        if self.links.get(place := (link.server.key, link.slot)) is link:
            del self.links[place]
            self._retired.add(link)
            self._core.spawn(self._close_when_idle(link))

    def reconcile(self) -> None:
        """Retire the links that their server's entry or pin no longer describes."""
        for link in list(self.links.values()):
            if not link.server.usable or link.recipe != recipe(link.server):
                self.retire(link)

    def expire(self) -> None:
        """Close per-user links that nobody uses."""
        oldest = time.monotonic() - self._core.config.limits.connection_idle_seconds
        for link in list(self.links.values()):
            if link.used < oldest and _spare(link):
                self.retire(link)

    async def close(self) -> None:
        links = [*self.links.values(), *self._retired]
        self.links.clear()
        self._retired.clear()
        await asyncio.gather(*(link.connection.close() for link in links if link.connected))

    def _reset(self, event: Json) -> None:
        if server := self._core.servers.by_key(event["server"]):
            for breaker in server.breakers.values():
                breaker.until = min(breaker.until, time.time())

    def _signed_in_or_out(self, event: Json) -> None:
        """A session, and what it listed, belong to whoever was signed in when it began."""
        if server := self._core.servers.by_key(event["server"]):
            server.breakers.pop(event["owner"], None)
            for link in list(self.links.values()):
                if link.server is server and link.owner == event["owner"]:
                    self.retire(link)
            self._core.resources.forget()
            if server.usable and event["owner"] in server.health:
                self.warm(server, event["owner"] or OWNER)

    def _add(self, server: Server, slot: str) -> Link:
        breaker = server.breakers.get(server.owner(slot))
        if breaker and breaker.cooling(time.time()):
            raise _unavailable(server, breaker, self._core.config.rules)
        if slot:
            self._make_room()
        link = self.links[server.key, slot] = Link(server, slot, self._noticed, self.retire)
        return link

    def _make_room(self) -> None:
        limit = self._core.config.limits.connections
        personal = [link for link in self.links.values() if link.slot]
        if len(personal) < limit:
            return
        if spare := [link for link in personal if _spare(link)]:
            self.retire(min(spare, key=lambda link: link.used))
            return
        problem = f"All {limit} per-user connections are in use"
        remedy = "Try again shortly, or raise `connections` under [limits]."
        raise ServerError("overloaded", problem, stage="admit", remedy=remedy).never_ran()

    def _prepare(self, link: Link) -> asyncio.Task[None]:
        if link.work is None or link.work.done():
            link.work = self._core.spawn(self._connect_and_compare(link))
        return link.work

    async def _connect_and_compare(self, link: Link) -> None:
        server, core = link.server, self._core
        try:
            if not link.connected:
                if not server.usable or link.recipe != recipe(server):
                    raise _replaced()
                tls = server.pin.tls if server.pin else ()
                link.connection = await self.connect(
                    server, link.owner, capabilities(server), tls, link
                )
                link.connected = True
            await self._compare(link)
        except LockgateError as error:
            self.retire(link)
            await self._failed(link, self.placed(error, server))
            raise
        except BaseException:
            self.retire(link)
            raise
        if (breaker := server.breakers.pop(link.owner, None)) and breaker.until:
            core.changed()
        await core.listeners.restore(link)

    async def _compare(self, link: Link) -> None:
        core, server = self._core, link.server
        for _ in range(_LISTINGS_IN_A_ROW):
            notices = link.notices
            live = await listing.read(link.connection, server.entry)
            if link.recipe != recipe(server):
                raise _replaced()
            link.digests = await pins.compare(core, server, link.owner, live)
            if link.notices == notices:
                limits = core.config.limits
                seconds = limits.recheck_seconds if live.ttl_ms is None else live.ttl_ms / 1000
                seconds = min(max(seconds, limits.recheck_min_seconds), limits.recheck_max_seconds)
                link.fresh_until = time.monotonic() + seconds
                break
            await asyncio.sleep(_PAUSE_SECONDS)
        for callback in core.on_listed:
            callback(server, live)

    async def _failed(self, link: Link, error: LockgateError) -> None:
        core, server, now = self._core, link.server, time.time()
        if link.recipe != recipe(server) or isinstance(error, StoreUnavailable):
            return
        if link.digests and isinstance(error, ServerError) and error.interrupted:
            return  # It worked before. Whether the server is down, the next connection will tell.
        log.warning("%s: %s", one_line(server.name), one_line(str(error)))
        if isinstance(error, TrustError):
            await pins.drifted(core, server, error)
            return
        failure, retry_at = Failure.of(error), 0.0
        if not isinstance(error, NeedsLogin):
            breaker = server.breakers.setdefault(link.owner, Breaker(failure))
            breaker.failed(failure, now, core.config.limits)
            retry_at = breaker.until
        server.health[link.owner] = health = Health(failure, now, retry_at)
        core.changed()
        with contextlib.suppress(StoreUnavailable):
            await core.store.put(HEALTH, f"{server.key}/{link.owner}", health)

    def _noticed(self, link: Link, method: str, params: Json) -> None:
        if self.links.get((link.server.key, link.slot)) is not link:
            return
        if link.connected and not link.fresh_until:
            self._prepare(link)
        self._core.resources.noticed(link, method, params)

    async def _close_when_idle(self, link: Link) -> None:
        if link.work:
            await asyncio.wait([link.work])
        # Whoever was just handed the link may still be writing the call's audit record.
        while link.alive and (link.connection.busy or time.monotonic() < link.used + 1):
            await asyncio.sleep(_PAUSE_SECONDS)
        if link.connected:
            await link.connection.close()
        self._retired.discard(link)


def _unavailable(server: Server, breaker: Breaker, rules: Rules) -> ServerError:
    failure, seconds = breaker.failure, math.ceil(breaker.until - time.time())
    cause = f"{failure.code}: {failure.message}" if rules.errors == "relayed" else failure.code
    return ServerError(
        "server_unavailable",
        f"{server.name} failed {breaker.failures} times in a row and is left alone for another"
        f" {seconds} s. The last failure was {cause}",
        stage=failure.stage,
        endpoint=failure.endpoint,
        remedy=f"To try now, run `{command('status', '--retry', server.name)}`.",
    ).never_ran()


def _spare(link: Link) -> bool:
    return bool(link.slot) and link.alive and not link.connection.busy and not link.watched


def _replaced() -> ServerError:
    problem = "The server's entry changed while it was being connected"
    return ServerError("disconnected", problem).never_ran().disconnected()
