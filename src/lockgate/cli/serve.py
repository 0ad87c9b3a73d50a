import contextlib
import gc
import ipaddress
import time
from typing import Annotated

import typer

from lockgate.cli import output, prompts
from lockgate.cli.jsonlog import json_logs
from lockgate.cli.options import Locked, flag
from lockgate.cli.runtime import (
    open_core,
    rare_collections,
    require_named_store,
    stop_signal,
    tracer,
)
from lockgate.console import sessions
from lockgate.gateway import descriptors, server
from lockgate.gateway.app import App
from lockgate.gateway.workers import Worker, supervise
from lockgate.host.listings.status import troubles
from lockgate.model.caller import Caller
from lockgate.protocol.errors import ConfigError
from lockgate.protocol.text import command

LOGGED_KEY_SECONDS = 3600


async def serve(
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="The address to listen on.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(metavar="PORT", min=0, max=65535, help="0 takes a free one.")
    ] = 8765,
    no_auth: Annotated[bool, flag("Open /mcp to every program on this machine.")] = False,
    locked: Locked = False,
    workers: Annotated[
        int, typer.Option(metavar="N", min=1, max=256, help="Processes that serve.")
    ] = 1,
    as_json: Annotated[
        bool, typer.Option("--json-logs", help="Log to stderr as one JSON object a line.")
    ] = False,
) -> None:
    """Serve the approved servers at /mcp, to clients of any protocol version.

    Without [identity], the first start makes an API key and prints it, once. It expires in an
    hour if this is a service: with no terminal, and with --json-logs or a --host beyond loopback.
    SIGTERM or Ctrl-C lets the calls under way finish; a second one does not wait.

    Examples:
      lockgate serve
      lockgate serve --no-auth --port 9000
      lockgate -c prod.toml serve --host 0.0.0.0 --locked
    """
    if no_auth and not _is_loopback(host):
        problem = f"--no-auth is only for loopback, and {host} is not a loopback address"
        raise ConfigError("no_auth_exposed", problem, remedy="Leave out --no-auth or --host.")
    require_named_store()
    descriptors.raise_limit()
    worker = Worker.this_process()
    announce = worker is None or worker.first
    with (
        worker.listener if worker else server.bind(host, port) as listener,
        stop_signal() as stop,
        rare_collections(),
        json_logs() if as_json else contextlib.nullcontext(),
    ):
        if workers > 1 and not worker:
            raise typer.Exit(await supervise(workers, listener, stop))
        async with open_core(locked=locked, serving=True) as core:
            app = App(core, no_auth=no_auth, trace=tracer())
            app.part("metrics")  # Counts from the first call on.
            gc.freeze()  # All this stays, so a full collection is shorter without it.
            if announce:  # Before the first answer, so that whoever gets one can read the key.
                service = as_json or not _is_loopback(host)
                await _announce(app, server.url_of(listener), service=service)
            async with server.listening(app, listener):
                await (worker.serve_until(stop) if worker else stop.wait())
                if announce and prompts.interactive():
                    output.line("Stopping once the calls under way end. Ctrl-C again stops now.")


async def _announce(app: App, url: str, *, service: bool) -> None:
    core = app.core
    output.line(f"Serving MCP at {url}/mcp")
    team = core.config.settings.identity is not None
    # What a service prints goes to log collectors, so no credential in it may last.
    logged = (service or team) and not prompts.interactive()
    output.line(await sessions.welcome(core, core.runtime.public_url or url, logged=logged))
    for trouble in troubles(core.catalog(Caller()), Caller()):
        output.line(trouble, "yellow")
    expires = time.time() + LOGGED_KEY_SECONDS if logged else None
    if not (app.no_auth or team) and (key := await app.identifier.keys.first(expires=expires)):
        note = "expires in an hour" if logged else "shown only this once"
        output.line(f"API key ({note}): {key}")
        output.line("Clients send it as `Authorization: Bearer KEY`.")
        if logged:
            output.line(
                f"For a key that lasts, run `{command('key', 'create', '--user', 'local')}`."
            )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
