"""`lockgate stdio`. An editor waits for this at every start, so it imports little."""

import os

from lockgate.cli.context import AsAgent, Locked, caller_of, open_core, stop_signal, tracer
from lockgate.gateway.stdio import Door, Pipes


async def stdio(agent: AsAgent = None, locked: Locked = False) -> None:
    """Serve the approved servers on stdin and stdout, to a client of any protocol version.

    This is the command to give an editor or an agent as its MCP server.

    Examples:
      lockgate stdio
      lockgate -c /srv/lockgate.toml stdio --agent support --locked
    """
    sink = os.dup(1)
    os.dup2(2, 1)  # Whatever else prints must not land among the messages.
    with stop_signal() as stop:
        async with open_core(locked=locked, serving=True) as core:
            caller = caller_of(core, agent)
            pipes = Pipes(0, sink, core.config.limits.stream_backlog)
            await Door(core, caller, pipes, tracer()).serve(stop)
