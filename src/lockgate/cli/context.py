"""What commands share: their common options, and the runtime."""

from typing import Annotated

import typer

from lockgate.cli.runtime import (
    OPTIONS,
    caller_of,
    load_config,
    open_core,
    stop_signal,
    trace,
    tracer,
)

__all__ = [
    "OPTIONS",
    "AsAgent",
    "AsJson",
    "Locked",
    "caller_of",
    "load_config",
    "open_core",
    "stop_signal",
    "trace",
    "tracer",
]

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Locked = Annotated[
    bool, typer.Option("--locked", help="Serve only what lockgate.lock holds, on its authority.")
]
AsAgent = Annotated[
    str | None, typer.Option("--agent", metavar="NAME", help="Act as this agent of the config.")
]
