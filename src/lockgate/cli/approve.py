"""`lockgate approve` and `lockgate deny`."""

from typing import Annotated

import typer

from lockgate.cli import approve_lock, output
from lockgate.cli.approve_flags import AcceptHints, AllowScripts, Flags, Newest, Yes
from lockgate.cli.approve_steps import Review
from lockgate.cli.options import flag
from lockgate.cli.runtime import open_core
from lockgate.host.admin.locking import Choice
from lockgate.host.inventory.lockfile import covers
from lockgate.host.inventory.server import Server
from lockgate.protocol.text import command, one_line


async def approve(
    names: Annotated[list[str] | None, typer.Argument(metavar="NAME")] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Every server that is not denied or switched off.")
    ] = False,
    yes: Yes = False,
    restricted: Annotated[bool, flag("Ask before every call; no destructive tools.")] = False,
    from_lock: Annotated[bool, flag("Take the definitions from lockgate.lock.")] = False,
    show: Annotated[bool, flag("Print each definition whole, and approve nothing.")] = False,
    accept_hints: AcceptHints = False,
    accept_tls_key: Annotated[bool, flag("Accept a TLS key other than the pinned one.")] = False,
    lift_restriction: Annotated[bool, flag("Make a restricted server trusted.")] = False,
    lift_denial: Annotated[bool, flag("Approve a named server that was denied.")] = False,
    ignore_signature: Annotated[bool, flag("Review it though its signature fails.")] = False,
    allow_scripts: AllowScripts = False,
    newest: Newest = False,
    unlocked: Annotated[bool, flag("Run the command as it is, and lock no code.")] = False,
) -> None:
    """Show what the servers run, then what they offer or what has changed, and pin it.

    Without a name, it takes the servers that are known to need a review.

    Examples:
      lockgate approve files
      lockgate approve --from-lock
    """
    if names and everything:
        raise typer.BadParameter("give either names or --all")
    if restricted and lift_restriction:
        raise typer.BadParameter("give either --restricted or --lift-restriction")
    if show and from_lock:
        raise typer.BadParameter("give either --show or --from-lock")
    if unlocked and (from_lock or not names):
        raise typer.BadParameter("--unlocked is for servers that you name, without --from-lock")
    flags = Flags(
        yes=yes,
        named=bool(names),
        restricted=restricted,
        show=show,
        accept_hints=accept_hints,
        accept_tls_key=accept_tls_key,
        ignore_signature=ignore_signature,
        lift_restriction=lift_restriction,
        lift_denial=lift_denial,
        allow_scripts=allow_scripts,
        code=Choice(newest=newest, unlocked=unlocked),
    )
    async with open_core(reviewing=True) as core:
        if from_lock:
            raise typer.Exit(await approve_lock.adopt(core, names or [], flags))
        servers = list(dict.fromkeys(core.servers.named(name) for name in names or ()))
        servers = servers or [s for s in core.servers.values() if _due(s, everything)]
        if not servers:
            output.note("No server waits for approval.")
        steps, before = Review(core, flags), {it: it.pin for it in servers}
        await steps.run(servers)
        pinned = (it for it, pin in before.items() if it.pin != pin)
        if core.config.lock_file.exists() and any(covers(core.config, it) for it in pinned):
            output.note(
                f"What runs with --locked has this only after `{command('lock')}`, and a rollout"
                " of the new lockfile.",
                "yellow",
            )
    raise typer.Exit(steps.status)


async def deny(names: Annotated[list[str], typer.Argument(metavar="NAME...")]) -> None:
    """Refuse a server, and stop being asked about it. `lockgate approve NAME` takes it back.

    Examples:
      lockgate deny weather
    """
    async with open_core() as core:
        for server in [core.servers.named(name) for name in names]:
            await core.reviews.deny(server)
            output.line(f"Denied {one_line(server.name)}.")


def _due(server: Server, everything: bool) -> bool:
    waits = server.state in ("pending", "changed") or server.waits_to_share or bool(server.held())
    return server.entry.enabled and server.state != "denied" and (everything or waits)
