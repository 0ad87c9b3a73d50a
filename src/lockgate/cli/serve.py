"""`lockgate serve`."""

import ipaddress
from typing import Annotated

import typer

from lockgate.cli import output
from lockgate.cli.context import Locked, open_core, stop_signal, tracer
from lockgate.gateway import server
from lockgate.gateway.app import App
from lockgate.protocol.errors import ConfigError


async def serve(
    host: Annotated[
        str, typer.Option("--host", metavar="ADDRESS", help="The address to listen on.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option("--port", metavar="PORT", min=0, max=65535, help="0 takes a free one.")
    ] = 8765,
    no_auth: Annotated[
        bool, typer.Option("--no-auth", help="Open /mcp to every program on this machine.")
    ] = False,
    locked: Locked = False,
) -> None:
    """Serve the approved servers at /mcp, to clients of any protocol version.

    The first start makes an API key and prints it, once. SIGTERM or Ctrl-C lets the calls under
    way finish; a second one does not wait.

    Examples:
      lockgate serve
      lockgate serve --no-auth --port 9000
      lockgate -c prod.toml serve --host 0.0.0.0 --locked
    """
    if no_auth and not _is_loopback(host):
        problem = f"--no-auth is only for loopback, and {host} is not a loopback address"
        raise ConfigError("no_auth_exposed", problem, remedy="Leave out --no-auth or --host.")
    with server.bind(host, port) as listener, stop_signal() as stop:
        async with open_core(locked=locked, serving=True) as core:
            app = App(core, no_auth=no_auth, trace=tracer())
            key = None if no_auth else await app.identifier.first_key()
            async with server.listening(app, listener) as url:
                output.line(f"Serving MCP at {url}/mcp")
                if key:
                    output.line(f"API key (shown only this once): {key}")
                    output.line("Clients send it as `Authorization: Bearer KEY`.")
                await stop.wait()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
