from typing import Annotated

import typer

from lockgate.cli import output
from lockgate.cli.runtime import open_core
from lockgate.console import sessions


async def console(
    port: Annotated[
        int, typer.Option(metavar="PORT", min=1, max=65535, help="Where `serve` listens.")
    ] = 8765,
) -> None:
    """Print a link that signs you in to a running gateway's console, once, as an admin.

    Examples:
      lockgate console
      lockgate console --port 9000
    """
    async with open_core() as core:
        output.line(
            await sessions.link(core, core.runtime.public_url or f"http://127.0.0.1:{port}")
        )
