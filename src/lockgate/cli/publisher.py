"""`lockgate publisher`: whose signatures stand in for an approval."""

from pathlib import Path
from typing import Annotated

import msgspec
import typer

from lockgate.cli import output
from lockgate.cli.options import AsJson, flag
from lockgate.cli.runtime import open_core
from lockgate.config.files import read_text
from lockgate.config.schema import AgentName, Origin, Publisher
from lockgate.protocol.errors import ConfigError
from lockgate.protocol.text import naming_config
from lockgate.protocol.wire import Json
from lockgate.trust import keys

publisher = typer.Typer(
    help="""Trust, list and revoke publishers' keys.

    A remote server in your own config that such a key signed needs no approval.

    Examples:
      lockgate publisher trust acme acme.key.pub --origin https://mcp.example.com
      lockgate publisher revoke acme
    """
)

Name = Annotated[str, typer.Argument(metavar="NAME", help="Your name for the key.")]


@publisher.command()
async def trust(
    name: Name,
    key: Annotated[str, typer.Argument(metavar="KEY", help="ed25519:..., or its .pub file.")],
    origin: Annotated[
        list[str],
        typer.Option(help="Such as https://mcp.example.com or https://*.example.com. Repeatable."),
    ],
    restricted: Annotated[bool, flag("Let its servers in as restricted.")] = False,
) -> None:
    """Trust a key for some origins. Get it from its publisher, not from the server."""
    _checked(name, AgentName, f"{name!r} is not a name of letters, digits, dots and dashes")
    for one in origin:
        _checked(one, Origin, f"{one!r} is not an origin, such as https://mcp.example.com")
    text = key if key.startswith("ed25519:") else read_text(Path(key)).strip()
    fields = {"key": text, "origins": origin, "level": "restricted" if restricted else "trusted"}
    try:
        new = msgspec.convert(fields, Publisher)
    except ValueError:  # The text may be a private key, so it is not repeated.
        problem = "That is not a public key, which is one line that starts with ed25519:"
        raise ConfigError("signing_key_invalid", problem, remedy="Ask for the .pub file.") from None
    async with open_core() as core:
        await core.signatures.trust(name, new)
    output.line(f"{name} ({keys.key_id(new.key)}) may now speak for {', '.join(origin)}.")


@publisher.command("list")
async def list_publishers(as_json: AsJson = False) -> None:
    """List the keys, from the config and from the store."""
    async with open_core() as core:
        known = sorted((await core.signatures.known()).items())
    revoked = {it.key for _, it in known if it.revoked}
    rows: list[Json] = [
        {
            "name": name,
            "level": "revoked" if it.key in revoked else it.level,
            "key_id": keys.key_id(it.key),
            "key": it.key,
            "origins": it.origins,
        }
        for name, it in known
    ]
    if as_json:
        output.document(rows)
    elif rows:
        cells = ([it["name"], it["level"], it["key_id"], " ".join(it["origins"])] for it in rows)
        output.table(("name", "level", "key id", "origins"), cells)
    else:
        output.note(
            naming_config("No publisher is trusted. Add one with `lockgate publisher trust`.")
        )


@publisher.command()
async def revoke(name: Name) -> None:
    """Refuse a key for good, and block the servers that it signed."""
    async with open_core() as core:
        await core.signatures.revoke(name)
    output.line(f"Revoked {name}'s key.")


def _checked(text: str, kind: object, problem: str) -> None:
    try:
        msgspec.convert(text, kind)
    except ValueError:
        raise typer.BadParameter(problem) from None
