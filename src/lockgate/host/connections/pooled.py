"""One connection in the pool, and how recently it was compared with its pin."""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from lockgate.config.limits import Limits
from lockgate.host.inventory import pages
from lockgate.host.inventory.server import Server
from lockgate.policy import permissions
from lockgate.protocol.wire import Json
from lockgate.trust.state import CONNECTION_FIELDS
from lockgate.upstream.connection import Connection
from lockgate.upstream.egress import Egress

_DEFINITIONS_CHANGED = frozenset(
    f"notifications/{kind}/list_changed" for kind in ("tools", "prompts", "resources")
)


class Slot(Struct, frozen=True):
    """Whom a connection is for."""

    user: str = ""  # Empty for the machine's own user, and for all if they share it.
    legacy: bool = False  # For legacy clients, if the server serves both eras.


class PooledConnection:
    connection: Connection  # Set before anyone is given the connection.
    egress: Egress | None = None
    confined = False

    def __init__(
        self,
        server: Server,
        slot: Slot,
        owner: str,
        limits: Limits,
        on_notice: Callable[["PooledConnection", str, Json], None],
        on_end: Callable[["PooledConnection"], None],
    ) -> None:
        self.id = secrets.token_hex(8)
        self.server = server
        self.slot = slot
        self.owner = owner  # Whose credentials it uses.
        self.serves_legacy = False  # Whether it is modern, and stands in for a legacy connection.
        self.connected = False
        self.retired = False
        self.digests: dict[str, str] = {}  # What this very connection last listed.
        self.fresh_until = 0.0  # Zero while an announced change has yet to be looked at.
        self.notices = 0  # How many times the server has said that its definitions changed.
        self.used = time.monotonic()
        self.timeouts = 0  # Of calls in a row, each sent after the last had timed out.
        self.timed_out_at = 0.0
        self.watched: frozenset[str] = frozenset()
        self.work: asyncio.Task[None] | None = None  # Connecting or comparing; callers share it.
        self._files: dict[Path, int | None] = {}  # With their inodes.
        self._recipe = _recipe(server, limits)
        self._on_notice = on_notice
        self._on_end = on_end

    @property
    def alive(self) -> bool:
        return self.connected and self.connection.alive

    @property
    def own_user(self) -> str:
        """Whose state it may hold, if it lists with the credentials that all users share."""
        return "" if self.owner or self.connection.handshake.stateless else self.slot.user

    @property
    def lost_a_file(self) -> bool:
        """Editors often save by replacing a file. A sandbox keeps the old one, so writes vanish."""
        return bool(self._files) and any(_inode(it) != was for it, was in self._files.items())

    def follow(self, files: Iterable[Path]) -> None:
        self._files = {it: _inode(it) for it in files}

    def outdated(self, limits: Limits) -> bool:
        """Whether the server is out of service, or a new connection would be made differently."""
        return not self.server.usable or self._recipe != _recipe(self.server, limits)

    def notified(self, method: str, params: Json) -> None:
        if method in _DEFINITIONS_CHANGED:
            self.notices += 1
            self.fresh_until = 0
        self._on_notice(self, method, params)

    def retire(self) -> None:
        self._on_end(self)

    closed = retire


def capabilities(server: Server) -> Json:
    kinds = permissions.may_ask(server.entry, server.state == "trusted")
    if server.peer and server.profile:
        return permissions.narrowed(server.peer.hello.capabilities, kinds)
    return pages.offered(server, permissions.offered(kinds))


def _inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except OSError:
        return None


def _recipe(server: Server, limits: Limits) -> object:
    """Header values are not in it: each request reads them anew, so they rotate without a break."""
    entry, target = server.entry, server.target
    fields = [getattr(entry, name) for name in (*sorted(CONNECTION_FIELDS), "era", "min_version")]
    expanded = target and (target.command, target.env, target.url, target.oauth)
    tls = server.pin and server.pin.tls
    # Limits reach a running connection, except for the cap of an event stream that is open.
    fields += [server.profile, entry.url and limits.message_bytes, server.code]
    if granted := server.pin and server.pin.permissions:  # A new host needs no restart.
        fields += [replace(granted, network=granted.network is True), server.editor_roots]
    return fields, expanded, server.launch, tls, entry.per_user, server.shared, capabilities(server)
