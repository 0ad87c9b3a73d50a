"""`lockgate secret`: values for `${secret:NAME}`, and the sealing key."""

import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Annotated

import typer

from lockgate.cli import output, prompts
from lockgate.cli.options import AsJson, flag
from lockgate.cli.runtime import open_log
from lockgate.config.limits import SECRET_BYTES
from lockgate.model.caller import LOCAL_USER
from lockgate.model.record import Record
from lockgate.protocol.errors import ConfigError, LockgateError
from lockgate.protocol.text import naming_config
from lockgate.store import SECRETS, Tx, sealing

secret = typer.Typer(
    help="""Keep secrets, encrypted, for the config to use as ${secret:NAME}.

    A value is never taken from the command line, and never shown again.

    Examples:
      lockgate secret set crm
      lockgate secret set signing-key < key.pem
    """
)


@secret.command("set")
async def set_secret(name: str) -> None:
    """Store a value, asked for on the terminal or read from stdin."""
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_./-]{0,199}", name):
        raise typer.BadParameter("a name is up to 200 letters, digits and _ . / -")
    if sys.stdin.isatty():
        value = await prompts.ask(f"Value of {name}:", otherwise="Pipe it in.", hidden=True)
    else:
        value = _piped()
    if not (value := value.strip()) or "\0" in value:
        raise _unfit("is empty" if not value else "holds a NUL character")
    await _commit("secret_set", lambda tx: tx.put(SECRETS, name, value), name=name)
    output.note(f"Stored. Use it in lockgate.toml as ${{secret:{name}}}.")


@secret.command("list")
async def list_secrets(as_json: AsJson = False) -> None:
    """List the names."""
    async with open_log() as (store, _):
        names = list(await store.items(SECRETS))
    if as_json:
        output.document([{"name": name} for name in names])
    elif names:
        output.table(("name",), ([name] for name in names))
    else:
        output.note(
            naming_config("There are no secrets. Store one with `lockgate secret set NAME`.")
        )


@secret.command()
async def remove(name: str) -> None:
    """Forget a secret."""

    def delete(tx: Tx) -> None:
        if not tx.delete(SECRETS, name):
            remedy = "See `lockgate secret list`."
            raise LockgateError("secret_unknown", f"There is no secret named {name}", remedy=remedy)

    await _commit("secret_removed", delete, name=name)
    output.note(f"Removed {name}.")


@secret.command("rotate-key")
async def rotate_key(
    revoke: Annotated[bool, flag("Also void every state sealed so far.")] = False,
) -> None:
    """Seal callers' state with a new key. Exchanges under way go on, unless revoked.

    To replace LOCKGATE_SECRET_KEY itself, run any command once with the new key in it and the old
    one in LOCKGATE_PREVIOUS_SECRET_KEY.
    """
    await _commit("sealing_key_rotated", partial(sealing.rotate, revoke=revoke), revoked=revoke)
    output.note("The sealing key is new" + (", and the earlier ones are void." if revoke else "."))


@secret.command("rotate-identity-key")
async def rotate_identity_key(
    revoke: Annotated[bool, flag("Sign with it at once, and withdraw the old keys.")] = False,
) -> None:
    """Publish a new key for `forward_identity`. It begins to sign in an hour."""
    from lockgate.auth import forwarding

    await _commit("identity_key_rotated", partial(forwarding.rotate, revoke=revoke), revoked=revoke)
    output.note("The new key " + ("signs, and is the only one." if revoke else "is published."))


def _piped() -> str:
    data = prompts.piped(SECRET_BYTES)
    if len(data) > SECRET_BYTES:
        raise _unfit(f"is over the limit of {SECRET_BYTES} bytes")
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise _unfit("is not UTF-8") from None


def _unfit(reason: str) -> ConfigError:
    return ConfigError("secret_invalid", f"The value {reason}", remedy="Nothing was stored.")


async def _commit(outcome: str, write: Callable[[Tx], object], **detail: object) -> None:
    record = Record(kind="config", caller=LOCAL_USER, outcome=outcome, detail=detail)
    async with open_log() as (_, audit):
        await audit.commit(record, write)
