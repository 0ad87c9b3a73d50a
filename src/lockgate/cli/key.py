"""`lockgate key`: callers' API keys."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from typing import Annotated

import typer

from lockgate.auth.keys import ApiKey, ApiKeys
from lockgate.cli import output
from lockgate.cli.options import AsJson, duration, flag
from lockgate.cli.runtime import open_core
from lockgate.host.admin.keys import create_key
from lockgate.protocol.text import command

key = typer.Typer(
    help="""Make, list, rotate and revoke the API keys that callers send to `lockgate serve`.

    Examples:
      lockgate key create --user an --agent support --scope crm:write --expires 90d
      lockgate key rotate 3f9a1c07b2e4 --overlap 1h
    """
)

Id = Annotated[str, typer.Argument(metavar="ID", help="As `lockgate key list` shows it.")]


def _seconds(text: str) -> float:
    if (seconds := 0 if text == "0" else duration(text)) is None:
        raise typer.BadParameter("give a whole number and s, m, h or d, such as 90d")
    return seconds


@key.command()
async def create(
    name: Annotated[str, typer.Option(help="What the key is for.", show_default=False)] = "",
    user: Annotated[
        str | None, typer.Option(help="Whose calls these are. One user's keys share consent.")
    ] = None,
    agent: Annotated[
        str | None, typer.Option(help="The one agent it may use. Default: every server.")
    ] = None,
    scope: Annotated[
        list[str] | None,
        typer.Option(help="A scope that it holds; repeatable. Default: none with --user, or all."),
    ] = None,
    no_scopes: Annotated[bool, flag("It holds no scope.")] = False,
    all_scopes: Annotated[bool, flag("It holds every scope.")] = False,
    expires: Annotated[
        float | None,
        typer.Option(parser=_seconds, metavar="DURATION", help="Such as 90d. Default: never."),
    ] = None,
    sets_run: Annotated[bool, flag("Let it name its run in the Lockgate-Run header.")] = False,
    as_json: AsJson = False,
) -> None:
    """Make a key, and print its secret this once."""
    if bool(scope) + no_scopes + all_scopes > 1:
        raise typer.BadParameter("give either --scope or --no-scopes or --all-scopes")
    async with open_core() as core:
        made, secret = await create_key(
            ApiKeys(core.store, core.audit),
            core.servers,
            name=name,
            user=user,
            agent=agent,
            scopes="all" if all_scopes else () if no_scopes else scope or None,
            sets_run=sets_run,
            expires=None if expires is None else time.time() + expires,
        )
    _hand_over(made, secret, as_json)


@key.command("list")
async def list_keys(as_json: AsJson = False) -> None:
    """List the keys, without their secrets."""
    async with _keys() as keys:
        found = await keys.list()
    if as_json:
        output.document([it.public() for it in found])
    elif found:
        output.table(("id", "name", "user", "agent", "expires", "scopes"), map(_row, found))
    else:
        output.note(f"There are no keys. Make one with `{command('key', 'create')}`.")


@key.command()
async def rotate(
    id: Id,
    overlap: Annotated[
        float,
        typer.Option(parser=_seconds, metavar="DURATION", help="How long the old key still works."),
    ] = "1d",  # type: ignore[assignment]  # Defaults pass through the parser.
    as_json: AsJson = False,
) -> None:
    """Make a successor with the same rights, and print its secret this once."""
    async with _keys() as keys:
        made, secret = await keys.rotate(id, overlap=overlap)
        ends = next((it.expires for it in await keys.list() if it.id == id), None)
    output.note(f"The key {id} works until {when(ends or time.time())}.")
    _hand_over(made, secret, as_json)


@key.command()
async def revoke(id: Id) -> None:
    """End a key now."""
    async with _keys() as keys:
        await keys.revoke(id)
    output.note(f"Revoked the key {id}.")


@asynccontextmanager
async def _keys() -> AsyncIterator[ApiKeys]:
    async with open_core() as core:
        yield ApiKeys(core.store, core.audit)


def _hand_over(made: ApiKey, secret: str, as_json: bool) -> None:
    if as_json:
        output.document(made.public() | {"secret": secret})
    else:
        output.note(f"Made the key {made.id} for {made.user}. Its secret is not shown again:")
        output.line(secret)


def _row(it: ApiKey) -> list[output.Cell]:
    expires = when(it.expires) if it.expires else "never"
    scopes = "(all)" if it.scopes is None else " ".join(it.scopes) or "(none)"
    state: output.Cell = (f"expired {expires}", "red") if it.expired else expires
    return [it.id, it.name or None, it.user, it.agent or "(any)", state, scopes]


def when(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M} UTC"
