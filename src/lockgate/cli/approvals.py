"""`lockgate approvals`: calls that wait for consent, and answers that were remembered."""

import time
from typing import Annotated, Any, Literal, cast

import typer

from lockgate.cli import output, prompts
from lockgate.cli.options import AsJson, flag
from lockgate.cli.runtime import open_core
from lockgate.host.calls import approvals as queue
from lockgate.host.calls.approvals import Answer, Approval, RememberedAnswer
from lockgate.policy import forms
from lockgate.protocol import wire
from lockgate.protocol.text import one_line
from lockgate.protocol.wire import Json

approvals = typer.Typer(
    help="""List, grant and refuse calls that wait for consent.

    A call waits here when its client cannot ask, its question was dismissed, or its agent has
    consent = "out_of_band". Once it is granted, the same call, made again, runs once.

    Examples:
      lockgate approvals
      lockgate approvals grant 3f9a1c07b2e4 --remember
    """
)

Id = Annotated[str, typer.Argument(metavar="ID", help="As the list shows it.")]
_PUBLIC = (
    "id",
    "user",
    "key",
    "agent",
    "run",
    "server",
    "tool",
    "arguments",
    "reason",
    "warnings",
    "created",
    "expires",
)


@approvals.callback(invoke_without_command=True)
def _default(context: typer.Context, as_json: AsJson = False) -> Any:
    return list_waiting(as_json) if context.invoked_subcommand is None else None


@approvals.command("list")
async def list_waiting(as_json: AsJson = False) -> None:
    """List the calls that wait, oldest first."""
    async with open_core() as core:
        waiting = await queue.waiting(core.runtime)
    if as_json:
        output.document([_document(it) for it in waiting])
    elif not waiting:
        output.note("No call waits for approval.")
    else:
        for it in waiting:
            _show(it)


@approvals.command()
async def grant(
    id: Id,
    run: Annotated[
        bool,
        flag(
            "Any call of this tool in that run. If the flow guard asked, it stops asking"
            " about this server there."
        ),
    ] = False,
    remember: Annotated[bool, flag("That caller, tool and values, for 30 days.")] = False,
    widen: Annotated[
        Literal["domain", "folder", "any"] | None,
        typer.Option(help="Remember it for a whole domain, a whole folder, or any arguments."),
    ] = None,
    yes: Annotated[bool, flag("Do not ask on a terminal.")] = False,
) -> None:
    """Show a waiting call, and let it run once."""
    if run and (remember or widen):
        raise typer.BadParameter("give either --run or --remember")
    async with open_core() as core:
        _show(it := await queue.find(core.runtime, id))
        answer = "run" if run else "remember" if remember else "once"
        answer = f"remember_{widen}" if widen else answer
        if widen and not ((option := it.option(answer)) and option.answer == answer):
            raise typer.BadParameter(f"this call cannot be remembered with --widen {widen}")
        # The id may have come from the model, so this may be the first sight of the call.
        asks = prompts.interactive() and not yes
        if asks and not await prompts.confirm("Grant it?", otherwise="Pass --yes."):
            output.note("Not granted. It still waits.")
            raise typer.Exit(1)
        it = await queue.decide(core.runtime, id, cast(Answer, answer))
    output.line(f"Granted {_call(it)}. It runs when the call is made again.")


@approvals.command()
async def refuse(id: Id) -> None:
    """Refuse a waiting call."""
    async with open_core() as core:
        it = await queue.decide(core.runtime, id, "refuse")
    output.line(f"Refused {_call(it)}.")


@approvals.command()
async def remembered(as_json: AsJson = False) -> None:
    """List the answers that stand."""
    async with open_core() as core:
        kept = await queue.remembered(core.runtime)
    if as_json:
        output.document(wire.builtins(kept))
    elif kept:
        rows = [(it.id, _left(it.expires), _call(it), it.covers) for it in kept]
        output.table(("id", "left", "call", "covers"), rows)
    else:
        output.note("No answer is remembered.")


@approvals.command()
async def forget(id: Id) -> None:
    """Take back a remembered answer, or a grant that has not been used."""
    async with open_core() as core:
        await queue.forget(core.runtime, id)
    output.line("Forgotten. The next such call asks again.")


def _document(it: Approval) -> Json:
    options = [one.shown for one in it.options]
    return {name: getattr(it, name) for name in _PUBLIC} | {"options": options}


def _show(it: Approval) -> None:
    output.line([(it.id, "bold"), (f"  {_call(it)}, for {_left(it.expires)} more", "")])
    if it.reason:
        output.line(f"  {one_line(it.reason)}", "yellow")
    for warning in it.warnings:
        output.line(f"  {warning}", "yellow")
    for line in forms.show(it.arguments or {}).split("\n"):
        output.line(f"  {line}")
    for option in it.options:
        how = "--" + option.answer.replace("remember_", "widen ")
        how = "Any grant" if it.hosts and option.answer == "remember" else how
        output.line(f"  {how} allows {option.covers}.", "dim")


def _call(it: Approval | RememberedAnswer) -> str:
    agent = f" as {it.agent}" if it.agent else ""
    key = f" with the key {it.key}" if it.key else ""
    return one_line(f"{it.tool} on {it.server}, by {it.user}{key}{agent}")


def _left(expires: float) -> str:
    minutes = max(1, round((expires - time.time()) / 60))
    return f"{minutes} min" if minutes < 48 * 60 else f"{round(minutes / (24 * 60))} days"
