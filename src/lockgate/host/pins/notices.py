"""Desktop notifications of what waits for review.

1. Each is shown once, however many processes find it.
2. It contains no text from a server, and no caller waits for it.
"""

import asyncio
import logging
import re
from collections.abc import Callable, Collection, Coroutine
from typing import Any

from msgspec import Struct

from lockgate.host.inventory.server import Server
from lockgate.host.pins import desktop
from lockgate.model.pin import Pin
from lockgate.protocol import lazy
from lockgate.protocol.text import command
from lockgate.store import Store, Table, Tx

log = logging.getLogger(__name__)

_MOST = 10  # Between two approvals, so that a server that keeps changing cannot flood the desktop.
_PLAIN_NAME = lazy.regex(r"\w[\w.-]{0,63}", re.ASCII)  # A project's file may have chosen it.


class _Notified(Struct, frozen=True):
    subjects: frozenset[str] = frozenset()  # Digests of definitions, and states of the server.
    count: int = 0


NOTIFIED = Table("told", _Notified)  # By server key.


class Notices:
    def __init__(self, store: Store, spawn: Callable[[Coroutine[Any, Any, None]], object]) -> None:
        self.enabled = False  # Off for commands, which print to the terminal.
        self._store = store
        self._spawn = spawn

    def held(self, server: Server, digests: Collection[str]) -> None:
        self._about(server, digests, "has new or changed definitions, which are held")

    def blocked(self, server: Server) -> None:
        """For a server that is pending or changed."""
        what = "waits for your approval" if server.state == "pending" else "has changed"
        self._about(server, [f"{server.state} {server.launch}"], what)

    def call_waits(self, server_name: str) -> None:
        """For the process that put the call in the queue."""
        if self.enabled:
            name = server_name if _PLAIN_NAME.fullmatch(server_name) else "a server"
            title = f"A call to {name} waits for your approval"
            self._spawn(self._show(title, command("approvals")))

    def host_refused(self, server_name: str) -> None:
        if self.enabled:
            plain = _PLAIN_NAME.fullmatch(server_name)
            title = f"{server_name if plain else 'A server'} asks to reach another host"
            self._spawn(self._show(title, command("grant", server_name if plain else "NAME")))

    def _about(self, server: Server, subjects: Collection[str], what: str) -> None:
        def claim(tx: Tx) -> bool:
            notified = tx.get(NOTIFIED, server.key) or _Notified()
            if notified.subjects.issuperset(subjects) or notified.count >= _MOST:
                return False
            more = _Notified(notified.subjects.union(subjects), notified.count + 1)
            tx.put(NOTIFIED, server.key, more)
            return True

        if self.enabled and subjects:
            plain = _PLAIN_NAME.fullmatch(name := server.name)
            title = f"{name if plain else 'A server'} {what}"
            self._spawn(self._show(title, command("approve", *[name] * bool(plain)), claim))

    async def _show(
        self, title: str, remedy: str, claim: Callable[[Tx], bool] | None = None
    ) -> None:
        try:
            found = await asyncio.to_thread(desktop.find)
            if found and (claim is None or await self._store.write(claim)):
                await desktop.notify(found, f"Lockgate: {title}", f"Run: {remedy}")
        except Exception as error:  # `lockgate status` still shows it.
            log.info("No desktop notification was shown: %r", error)


def reset(tx: Tx, server_key: str, pin: Pin) -> None:
    """After a new pin, only the definitions that it leaves held count as notified."""
    if notified := tx.get(NOTIFIED, server_key):
        approved = {it.digest for one in pin.definitions.values() for it in one.versions}
        left = (it for it in notified.subjects - approved if it.startswith("sha256:"))
        tx.put(NOTIFIED, server_key, _Notified(frozenset(left)))
