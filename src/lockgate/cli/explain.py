"""`lockgate explain`."""

from typing import Annotated

import msgspec
import typer

from lockgate.cli import output
from lockgate.cli.call import Arguments, parse_arguments
from lockgate.cli.options import AsAgent, AsJson, Locked
from lockgate.cli.runtime import open_core
from lockgate.model.caller import LOCAL_USER

_STYLES: dict[str, output.Style] = {"runs": "green", "refused": "red"}


async def explain(
    tool: Annotated[str, typer.Argument(metavar="TOOL", help="As `lockgate tools` lists it.")],
    arguments: Arguments = "{}",
    user: Annotated[
        str, typer.Option(metavar="NAME", help="The caller, such as sso:mia.")
    ] = LOCAL_USER,
    groups: Annotated[
        list[str] | None,
        typer.Option("--group", metavar="NAME", help="In place of their own. It can be repeated."),
    ] = None,
    agent: AsAgent = None,
    locked: Locked = False,
    as_json: AsJson = False,
) -> None:
    """Say what would happen to a tool call, and why. Nothing is called.

    Examples:
      lockgate explain billing_refund --args '{"amount": 900}' --user sso:mia
    """
    async with open_core(locked=locked, reviewing=True) as core:
        given = parse_arguments(core, arguments)
        caller = await core.explainer.caller(tool, user, groups, agent)
        found = await core.explainer.explain(caller, tool, given)
    if as_json:
        output.document(msgspec.to_builtins(found))
        return
    label = f"{found.outcome} [{found.code}]" if found.code else found.outcome
    output.line([(f"{label}: ", _STYLES.get(found.outcome, "yellow")), (found.summary, "")])
    for step in found.steps:
        output.line(f"  {step}")
