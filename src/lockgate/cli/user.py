"""`lockgate user`: who calls the gateway, and cutting someone off."""

from typing import Annotated

import msgspec
import typer

from lockgate.cli import output
from lockgate.cli.key import when
from lockgate.cli.options import AsJson, flag
from lockgate.cli.runtime import open_core
from lockgate.host.admin.users import User
from lockgate.model.caller import LOCAL_USER
from lockgate.protocol.text import one_line

user = typer.Typer(
    help="""List the gateway's users, and block or unblock one.

    Examples:
      lockgate user list
      lockgate user block sso:an --reason "Left the company"
    """
)

Name = Annotated[str, typer.Argument(metavar="USER", help="As `lockgate user list` shows it.")]


@user.command("list")
async def list_users(as_json: AsJson = False) -> None:
    """List everyone who has signed in, has a key or is blocked."""
    async with open_core() as core:
        found = await core.users.list()
    if as_json:
        output.document(msgspec.to_builtins(found))
    elif found:
        output.table(("user", "state", "email", "last seen", "keys", "groups"), map(_row, found))
    else:
        output.note("Nobody has signed in yet, and no key names a user.")


@user.command()
async def show(name: Name, as_json: AsJson = False) -> None:
    """Show a user, and all that a block would cut off."""
    async with open_core() as core:
        details = await core.users.show(name)
    if as_json:
        return output.document(msgspec.to_builtins(details))
    it, block = details.user, details.user.block
    facts = {
        "User": it.user,
        "Name": it.name,
        "Email": it.email,
        "Blocked": f"{when(block.since)} by {block.by}. {block.reason}".strip() if block else "no",
        "Groups": ", ".join(it.groups),
        "Last seen": it.last_seen and when(it.last_seen),
        "Keys": ", ".join(details.keys),
        "Signed in to": ", ".join(details.sign_ins),
        "Remembered": ", ".join(details.remembered),
        "Approvals": details.approvals,
        "Open tasks": details.tasks,
    }
    for label, value in facts.items():
        output.line([(f"{label:<14}", "bold"), (one_line(str(value or "-")), "")])
    return None


@user.command()
async def block(
    name: Name,
    reason: Annotated[str, typer.Option(help="Kept in the log.", show_default=False)] = "",
    force: Annotated[bool, flag("Even if nobody of that name has been seen.")] = False,
    as_json: AsJson = False,
) -> None:
    """Cut a user off on every replica, and revoke their tokens for servers."""
    async with open_core() as core:
        done = await core.users.block(name, by=LOCAL_USER, reason=reason, force=force)
    if as_json:
        return output.document(msgspec.to_builtins(done))
    output.line(f"Blocked {one_line(name)}.")
    counts = {
        "Keys suspended": done.keys,
        "Remembered answers deleted": done.remembered,
        "Approvals deleted": done.approvals,
        "Tasks ended": done.tasks,
        "Tokens revoked for": ", ".join(done.revoked),
    }
    for label, value in counts.items():
        if value:
            output.line(one_line(f"  {label}: {value}"))
    for server in done.not_revoked:
        problem = f"The tokens for {one_line(server)} are deleted, but were not revoked."
        output.note(f"{problem} Remove the access in its provider's settings.", "yellow")
    return None


@user.command()
async def unblock(name: Name) -> None:
    """Let a user in again. Their keys work, and they must sign in to servers anew."""
    async with open_core() as core:
        await core.users.unblock(name, by=LOCAL_USER)
    output.line(f"Unblocked {one_line(name)}.")


def _row(it: User) -> list[output.Cell]:
    state: output.Cell = ("blocked", "red") if it.block else "active"
    seen = when(it.last_seen) if it.last_seen else None
    return [it.user, state, it.email or None, seen, it.keys, ", ".join(it.groups) or None]
