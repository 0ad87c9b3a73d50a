"""Comparing live servers with the lockfile, or with their pins where there is none.

A server whose entry differs is reported and never launched. Nor is one from a project's file on
the strength of that project's own lockfile, unless the user says `--locked`.
"""

import asyncio
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from lockgate.host.admin.inspecting import Inspector
from lockgate.host.admin.signed import SignedServers
from lockgate.host.inventory import lockfile, pages
from lockgate.host.inventory.inventory import Inventory
from lockgate.host.inventory.lockfile import Lock
from lockgate.host.inventory.server import Server
from lockgate.host.runtime import Runtime
from lockgate.model.pin import ApprovedLevel
from lockgate.model.server import Failure
from lockgate.protocol.errors import LockgateError, NeedsLogin, TrustError
from lockgate.trust import diff, state
from lockgate.trust.definitions import Change

_AT_ONCE = 8
_PER_USER = Failure(
    "needs_login",
    "Its entry matches. Only a user who has signed in can list its definitions",
    "login",
    remedy="The gateway compares them for each user.",
)


class Finding(Struct, frozen=True):
    name: str
    verdict: Literal["ok", "drift", "failed", "unchecked"]
    failure: Failure | None = None
    entry: tuple[diff.Edit, ...] = ()
    definitions: tuple[Change, ...] = ()


@dataclass(eq=False)
class Drift:
    runtime: Runtime
    inventory: Inventory
    inspector: Inspector
    signed: SignedServers

    async def survey(
        self, lock: Lock | None, name: str | None = None, *, locked: bool = False
    ) -> list[Finding]:
        config = self.runtime.config
        covered = {it.lock_name for it in self.inventory.values() if lockfile.covers(config, it)}
        gone = sorted(lock.servers.keys() - covered) if lock else []
        if name is not None:
            gone = [name] if name in gone else []
            servers = [] if gone else [self.inventory.named(name)]
        else:
            servers = [server for server in self.inventory.values() if self._matters(lock, server)]
        turns = asyncio.Semaphore(_AT_ONCE)

        async def examine(server: Server) -> Finding:
            try:
                async with turns:
                    if lock and lockfile.covers(config, server):
                        return await self._against_lock(lock, server, locked)
                    return await self._against_pin(server)
            except LockgateError as error:
                if lock and server.entry.per_user and isinstance(error, NeedsLogin):
                    return Finding(server.name, "unchecked", _PER_USER)
                drift = isinstance(error, TrustError)
                return Finding(server.name, "drift" if drift else "failed", Failure.of(error))

        found = await asyncio.gather(*map(examine, servers))
        return found + [_stale(one, "It is in the lockfile and not in the config") for one in gone]

    def _matters(self, lock: Lock | None, server: Server) -> bool:
        if not server.entry.enabled or server.state == "denied":
            return False
        if lock and not lockfile.covers(self.runtime.config, server):
            # The user's own editor entries are in no lockfile, so their pins are used.
            return self.runtime.config.project is None and server.pin is not None
        if lock and (locked := lock.servers.get(server.lock_name)):
            return locked.level != "denied"
        # A server that was only discovered cannot drift.
        return server.pin is not None or not server.declared.discovered

    async def _against_lock(self, lock: Lock, server: Server, locked: bool) -> Finding:
        if (pin := lock.pin(server)) is None:
            return _stale(server.name, "It is in the config and not in the lockfile")
        if entry := lock.changes(server):
            return _stale(server.name, "Its entry differs from the lockfile's", tuple(entry))
        server.located()
        if server.state == "denied":
            raise server.refusal()
        if server.declared.scope == "project" and not (server.usable or locked):
            error = server.refusal()
            error.remedy = (
                "Run `lockgate approve --from-lock`, or pass --locked to run its command."
            )
            raise error
        return await self._inspected(server.under(pin))

    async def _against_pin(self, server: Server) -> Finding:
        if await self.signed.adopt(server):
            return Finding(server.name, "ok")
        if server.pin and state.differences(server.declared, server.pin):
            entry = diff.words(server.pin.entry, state.pinned_entry(server.entry))
            return Finding(server.name, "drift", Failure.of(server.refusal()), tuple(entry))
        return await self._inspected(server)

    async def _inspected(self, server: Server) -> Finding:
        if not server.usable:
            raise server.refusal()
        level: ApprovedLevel = "trusted" if server.state == "trusted" else "restricted"
        with_pages = pages.are_pinned(server)  # A pin from before pages were pinned is no drift.
        changes = (await self.inspector.inspect(server, level=level, with_pages=with_pages)).drift
        return Finding(server.name, "drift" if changes else "ok", definitions=tuple(changes))


def _stale(name: str, problem: str, entry: tuple[diff.Edit, ...] = ()) -> Finding:
    remedy = "If that is intended, approve what is new and run `lockgate lock`."
    failure = Failure("lock_differs", problem, "verify", remedy=remedy)
    return Finding(name, "drift", failure, entry)
