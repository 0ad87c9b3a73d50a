"""The lines: who gets which, and when one is closed.

1. Only a usable server is connected to, and a line is handed out only once what it lists has
   been compared with the pin, recently enough.
2. Callers share a line, unless credentials are per user or a legacy server may ask questions.
3. A line that is replaced finishes its calls first.
"""

import asyncio
import math
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from lockgate.auth.logins import LOGINS
from lockgate.config.schema import Rules
from lockgate.host import connecting
from lockgate.host.breaker import Breaker
from lockgate.host.line import Line
from lockgate.host.server import Server
from lockgate.model.caller import OWNER
from lockgate.protocol.errors import ServerError
from lockgate.protocol.text import command
from lockgate.protocol.wire import Json

if TYPE_CHECKING:
    from lockgate.host.core import Core

_POLL_SECONDS = 0.1
_RETRY = "retry"


class Pool:
    def __init__(self, core: "Core") -> None:
        self.lines: dict[tuple[str, str], Line] = {}  # By server key and slot.
        self._core = core
        self._retired: set[Line] = set()

    @property
    def busy(self) -> bool:
        everyone = (*self.lines.values(), *self._retired)
        return any(line.alive and line.connection.busy for line in everyone)

    def subscribe(self) -> list[Callable[[], None]]:
        store = self._core.store
        return [
            store.subscribe(_RETRY, self._reset),
            store.subscribe(LOGINS, self._signed_in_or_out),
        ]

    def slot(self, server: Server, user: str) -> str:
        entry = server.declared.entry
        if entry.per_user:
            return user
        if user == OWNER or not entry.may_ask:
            return ""
        return "" if (known := server.handshake) and not known.legacy else user

    def running(self, server: Server, user: str) -> Line | None:
        line = self.lines.get((server.key, self.slot(server, user)))
        return line if line and line.alive else None

    def by_id(self, id: str) -> Line | None:
        everyone = (*self.lines.values(), *self._retired)
        return next((line for line in everyone if line.id == id and line.alive), None)

    async def get(self, server: Server, user: str, *, recheck: bool = False) -> Line:
        """This user's line to a server. Raises LockgateError; nothing of theirs has been sent."""
        if not server.usable:
            raise server.refusal()
        place = server.key, self.slot(server, user)
        line = self.lines.get(place)
        if line and line.connected and not line.connection.alive:
            self.retire(line)
            line = None
        if line is None:
            line = self._add(server, place[1])
        line.used = now = time.monotonic()
        if recheck or now >= line.fresh_until:
            worked, work = bool(line.digests), self._prepare(line)
            await asyncio.wait([work])  # One caller's giving up must not undo a shared start.
            if work.cancelled():
                raise closing()
            try:
                work.result()
            except ServerError as error:
                if not (error.interrupted and (worked or line.outdated(self._core.config.limits))):
                    raise
                return await self.get(server, user)
            if not server.usable:
                raise server.refusal()
        return line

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

    def retire(self, line: Line) -> None:
        if self.lines.get(place := (line.server.key, line.slot)) is line:
            del self.lines[place]
            line.retired = True
            self._retired.add(line)
            self._core.spawn(self._close_when_idle(line))

    def reconcile(self) -> None:
        """Retire the lines that the config and the pins no longer describe."""
        for line in list(self.lines.values()):
            if line.outdated(self._core.config.limits):
                self.retire(line)

    def expire(self) -> None:
        """Close per-user lines that nobody uses."""
        oldest = time.monotonic() - self._core.config.limits.connection_idle_seconds
        for line in list(self.lines.values()):
            if line.used < oldest and _spare(line):
                self.retire(line)

    async def close(self) -> None:
        lines = [*self.lines.values(), *self._retired]
        self.lines.clear()
        self._retired.clear()
        await asyncio.gather(*(line.connection.close() for line in lines if line.connected))

    def _reset(self, event: Json) -> None:
        if server := self._core.servers.by_key(event["server"]):
            for breaker in server.breakers.values():
                breaker.until = min(breaker.until, time.time())

    def _signed_in_or_out(self, event: Json) -> None:
        """A session, and what it listed, belong to whoever was signed in when it began."""
        if server := self._core.servers.by_key(event["server"]):
            server.breakers.pop(event["owner"], None)
            for line in list(self.lines.values()):
                if line.server is server and line.owner == event["owner"]:
                    self.retire(line)
            self._core.resources.forget()
            if server.usable and event["owner"] in server.health:
                self.warm(server, event["owner"] or OWNER)

    def _add(self, server: Server, slot: str) -> Line:
        if self._core.background.closed:
            raise closing()
        breaker = server.breakers.get(server.owner(slot))
        if breaker and breaker.cooling(time.time()):
            raise _unavailable(server, breaker, self._core.config.rules)
        if slot:
            self._make_room()
        line = Line(server, slot, self._core.config.limits, self._noticed, self.retire)
        self.lines[server.key, slot] = line
        return line

    def _make_room(self) -> None:
        limit = self._core.config.limits.connections
        personal = [line for line in self.lines.values() if line.slot]
        if len(personal) < limit:
            return
        if spare := [line for line in personal if _spare(line)]:
            self.retire(min(spare, key=lambda line: line.used))
            return
        problem = f"All {limit} per-user connections are in use"
        remedy = "Try again shortly, or raise `connections` under [limits]."
        raise ServerError("overloaded", problem, stage="admit", remedy=remedy).never_ran()

    def _prepare(self, line: Line) -> asyncio.Task[None]:
        if line.work is None or line.work.done():
            line.work = self._core.spawn(connecting.prepare(self._core, line))
        return line.work

    def _noticed(self, line: Line, method: str, params: Json) -> None:
        if line.retired:
            return
        if line.connected and not line.fresh_until:
            self._prepare(line)
        self._core.resources.noticed(line, method, params)

    async def _close_when_idle(self, line: Line) -> None:
        if line.work:
            await asyncio.wait([line.work])
        # Whoever was just handed the line may still be writing the call's audit record.
        while line.alive and (line.connection.busy or time.monotonic() < line.used + 1):
            await asyncio.sleep(_POLL_SECONDS)
        if line.connected:
            await line.connection.close()
        self._retired.discard(line)


def closing() -> ServerError:
    return ServerError("closing", "Lockgate is shutting down", stage="admit").never_ran()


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


def _spare(line: Line) -> bool:
    return bool(line.slot) and line.alive and not line.connection.busy and not line.watched
