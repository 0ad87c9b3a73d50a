"""`lockgate grant`."""

from pathlib import Path
from typing import Annotated

import msgspec
import typer

from lockgate.cli import approve_view as view
from lockgate.cli import output, prompts
from lockgate.cli.options import AsJson, flag
from lockgate.cli.runtime import open_core
from lockgate.host.admin import access
from lockgate.host.admin.refused_hosts import RefusedHosts
from lockgate.host.inventory.server import Server
from lockgate.model import hosts
from lockgate.model.caller import LOCAL_USER
from lockgate.model.permissions import Permissions
from lockgate.protocol.errors import TrustError
from lockgate.protocol.text import command, one_line
from lockgate.upstream.sandbox import places

_Many = list[str] | None


async def grant(
    name: str,
    write: Annotated[
        _Many, typer.Option(metavar="PATH", help="Let it read and change this.")
    ] = None,
    read: Annotated[_Many, typer.Option(metavar="PATH", help="Let it read this.")] = None,
    host: Annotated[
        _Many, typer.Option("--host", help="Let it connect there. '*' is any public host.")
    ] = None,
    variable: Annotated[
        _Many, typer.Option(metavar="NAME", help="Let it inherit this variable.")
    ] = None,
    everything: Annotated[bool, flag("Run it without a sandbox.")] = False,
    dismiss: Annotated[
        _Many, typer.Option(metavar="HOST", help="Stop asking about a refused host.")
    ] = None,
    undo: Annotated[bool, flag("Take these back.")] = False,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Do not ask about credentials or --everything.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Give a confined server a folder, a host or a variable. Without one, show what it has.

    It also shows the hosts that the server was refused, and in a terminal asks about each.

    Examples:
      lockgate grant files
      lockgate grant files --write ~/Documents
      lockgate grant fetch --undo --host localhost
    """
    paths = [_absolute(it) for it in (write, read)]
    named = Permissions(
        write=paths[0], read=paths[1], variables=tuple(variable or ()), network=tuple(host or ())
    )
    names_some = named != Permissions()
    if everything and names_some:
        raise typer.BadParameter("give --everything alone")
    if undo and not (everything or names_some):
        raise typer.BadParameter("say what to take back")
    async with open_core() as core:
        server = core.servers.named(name)
        if not server.located().command:
            raise typer.BadParameter(f"{one_line(name)} is a remote server, and has no sandbox")
        if not (undo or yes):
            await _confirm(server, named, everything)
        if everything:
            await core.grants.set_confined(server, undo)
        elif names_some:
            await (core.grants.undo if undo else core.grants.grant)(server, named)
        for each in dismiss or ():
            if not await core.refused_hosts.dismiss(server, each, by=LOCAL_USER):
                raise typer.BadParameter(f"{one_line(name)} was not refused {one_line(each)}")
        if prompts.interactive() and not (everything or names_some or dismiss or yes or as_json):
            await _ask_about_hosts(core.refused_hosts, server)
        refused = [it.host for it in await core.refused_hosts.waiting(server)]
        facts, granted = access.describe(server), core.grants.of(server)
    if as_json:
        given = granted and msgspec.structs.asdict(granted)
        output.document({"access": facts, "granted": given, "refused": refused})
        return
    output.line(one_line(server.name), "bold")
    for label, text in (*facts, *_granted(granted), *(("refused", it) for it in refused)):
        view.fact(label, text)
    if not server.as_approved:
        output.note(f"It waits for `{command('approve', server.name)}`.")


def _absolute(texts: _Many) -> tuple[str, ...]:
    """An empty one, as from an unset shell variable, stays empty and is refused."""
    return tuple(text and str(places.absolute(text, str(Path.cwd()))) for text in texts or ())


async def _confirm(server: Server, named: Permissions, everything: bool) -> None:
    """A server's own error can suggest this command, so what matters most is asked about."""
    paths = [Path(text) for text in (*named.write, *named.read) if text]
    secret = [
        f"the credentials in {places.short(it)}" for it in paths if places.holds_credentials(it)
    ]
    if what := access.EVERYTHING if everything else ", ".join(secret):
        question = f"Give {server.name} {what}?"
        if not await prompts.confirm(question, otherwise="If you mean it, pass --yes."):
            raise TrustError("approval_declined", "Nothing was granted", stage="verify")


async def _ask_about_hosts(refused: RefusedHosts, server: Server) -> None:
    for each in await refused.waiting(server):
        question = f"{server.name} tried to reach {hosts.describe(each.host)}. Allow it?"
        if await prompts.confirm(question, otherwise="Pass --host or --dismiss."):
            await refused.allow(server, each.host, by=LOCAL_USER)
        else:
            await refused.dismiss(server, each.host, by=LOCAL_USER)


def _granted(granted: Permissions | None) -> list[tuple[str, str]]:
    if granted is None:
        return []
    network = () if isinstance(granted.network, bool) else granted.network
    kinds = {"write": granted.write, "read": granted.read, "host": network}
    kinds["variable"] = granted.variables
    return [("granted", f"--{kind} {it}") for kind, items in kinds.items() for it in items]
