"""Whether a server is confined. A review and a later start get the same answer from here.

1. `sandbox = true`, and a limit on the network, always confine, or the server is refused.
2. `auto` confines locked packages, where the system can. Where it cannot keep a server to a list
   of hosts, the rest of the sandbox still holds.
3. A server that was approved without a sandbox stays so, until its entry changes or its code is
   first locked.
"""

import contextlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import unquote

from msgspec.structs import replace

from lockgate.host.inventory.server import Server
from lockgate.model.permissions import Permissions
from lockgate.model.server import Target
from lockgate.protocol import lazy
from lockgate.protocol.errors import ServerError
from lockgate.protocol.text import command
from lockgate.trust import known_servers
from lockgate.upstream import egress, sandbox
from lockgate.upstream.sandbox import folders, places

_FILE_URI = lazy.regex(r"file://(?:localhost)?(/.*)")


def to_pin(server: Server, locked: bool) -> Permissions | None:
    """What an approval records. It does not depend on this system, so it serves colleagues too."""
    if server.pin and server.as_approved and server.entry.needs_sandbox:
        return server.pin.permissions
    return None if _exemption(server, locked) else server.grants or Permissions()


def why_not(server: Server, locked: bool) -> str | None:
    """Why a local server has all of its user's rights, and the remedy. None if it has not."""
    if server.entry.needs_sandbox:
        return None
    return _exemption(server, locked) or sandbox.problem()


def why_online(server: Server) -> str | None:
    """Why a confined server has the whole network, and not its list. None if the list holds."""
    if server.entry.needs_sandbox or isinstance(server.permissions.network, bool):
        return None
    reason = egress.unavailable()
    return reason and f"it can reach any host, since {reason}. Its other permissions hold."


def is_locked(server: Server) -> bool:
    """Whether its pin holds a tree of packages."""
    return server.package is not None and server.code is not None


def applied(server: Server, target: Target) -> Target:
    """A local server's target, as it is started. Reads the disk."""
    confined = why_not(server, target.copy is not None) is None
    try:
        return sandbox.adapted(_confined(server, target) if confined else target)
    except OSError as error:
        problem = f"What the server saves could not be kept: {error}"
        raise ServerError("spawn_failed", problem).never_ran() from None


def seen_from_inside(server: Server) -> tuple[Target, str | None, Sequence[str]]:
    """The target, package and own arguments by which its folders are found, without a start."""
    target, request = _confined(server, server.located()), server.package
    name = request.name if request else None
    target = replace(target, env=sandbox.variables(target, name))
    return target, name, request.args if request else target.command[1:]


def lacking(server: Server, uris: Iterable[object]) -> tuple[str, ...]:
    """The folders among an editor's roots that its sandbox would not have without them."""
    if not _takes_roots(server):
        return ()
    target, name, args = seen_from_inside(server)
    roots = [Path(unquote(it[1])) for it in map(_FILE_URI.fullmatch, map(str, uris)) if it]
    with contextlib.suppress(ValueError):  # Its start says what is wrong.
        without = folders.of(replace(target, editor_roots=()), name, args)
        needed = (it for it in roots if not without.contain(it) and folders.may_come_unnamed(it))
        return tuple(sorted({os.path.normpath(it) for it in needed}))
    return ()


def lone_files(server: Server) -> list[Path]:
    """The files that its sandbox has without their folders."""
    with contextlib.suppress(OSError, ValueError):  # Its start says what is wrong.
        given = folders.of(*seen_from_inside(server))
        return [
            it
            for it in (*given.write, *given.read)
            if it.is_file() and (not given.contain(it.parent) or places.holds_credentials(it))
        ]
    return []


def asks_for_roots_late(server: Server) -> bool:
    """A browser server asks during its first call, and a restart then would close its page."""
    request = server.package
    return bool(request and known_servers.needs(request.name).browser and _takes_roots(server))


def _takes_roots(server: Server) -> bool:
    request = server.package
    wants = request and server.entry.sandbox == "auto" and known_servers.needs(request.name).project
    return bool(wants and not why_not(server, is_locked(server)))


def _confined(server: Server, target: Target) -> Target:
    given = replace(server.permissions, network=True) if why_online(server) else server.permissions
    return replace(target, permissions=given, editor_roots=server.editor_roots)


def _exemption(server: Server, locked: bool) -> str | None:
    entry, pin = server.entry, server.pin if server.as_approved else None
    if not entry.command or entry.sandbox is False:
        return "its entry says sandbox = false."
    if entry.needs_sandbox:
        return None
    if not (locked and server.package):
        return "only locked packages are confined by default."
    if pin and pin.permissions is not None:
        return None
    if reason := _obstacle(server):
        return f"{reason}."
    if server.grants is None or (pin and pin.code):
        undo = command("grant", server.name, "--undo", "--everything")
        return f"it was approved without a sandbox. `{undo}` confines it."
    return None


def _obstacle(server: Server) -> str | None:
    target, name, args = seen_from_inside(server)
    if reason := known_servers.obstacle(name, args, target.env):
        return reason
    try:
        homeless = folders.of(target, name, args).homeless
    except ValueError:  # Its start says what is wrong.
        return None
    if homeless is None:
        return None
    return (
        f"to save {places.short(homeless)} it needs all of your home folder."
        " Move that file into a folder to confine it"
    )
