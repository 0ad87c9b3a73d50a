"""`lockgate stdio`, where its command line is not a plain one (see stdio_start.py)."""

from lockgate.cli import stdio_start
from lockgate.cli.options import AsAgent, Locked


async def stdio(agent: AsAgent = None, locked: Locked = False) -> None:
    """Serve the approved servers on stdin and stdout, to a client of any protocol version.

    This is the command to give an editor or an agent as its MCP server.

    Examples:
      lockgate stdio
      lockgate -c /srv/lockgate.toml stdio --agent support --locked
    """
    await stdio_start.serve(agent, locked)
