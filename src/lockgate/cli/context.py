"""What every command starts from: the global options, the config, the host and an event loop."""

import asyncio
import logging
import sys
from collections.abc import Coroutine
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypeVar

import typer

from lockgate.cli import output
from lockgate.protocol import wire

if TYPE_CHECKING:
    from lockgate.config.files import Config
    from lockgate.host.core import Core

T = TypeVar("T")

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Locked = Annotated[
    bool, typer.Option("--locked", help="Serve only what lockgate.lock holds, on its authority.")
]
AsAgent = Annotated[
    str | None, typer.Option("--agent", metavar="NAME", help="Act as this agent of the config.")
]


class Options(NamedTuple):
    config: Path | None = None
    verbose: bool = False
    trace: bool = False


OPTIONS: ContextVar[Options] = ContextVar("options", default=Options())  # noqa: B039 (immutable)


def load_config() -> "Config":
    from lockgate.config import files

    return files.load(OPTIONS.get().config)


def open_core(
    *, locked: bool = False, serving: bool = False
) -> AbstractAsyncContextManager["Core"]:
    from lockgate.host.core import Core

    options = OPTIONS.get()
    traced = trace if options.trace else None
    return Core.open(options.config, locked=locked, serving=serving, trace=traced)


def trace(direction: str, message: wire.Json) -> None:
    output.note(f"{direction} {wire.text(message)}", "dim")


def run(work: Coroutine[Any, Any, T]) -> T:
    """Run a command's coroutine, with Lockgate's log on stderr."""
    log = logging.getLogger("lockgate")
    level = log.level
    log.setLevel(logging.DEBUG if OPTIONS.get().verbose else logging.WARNING)
    log.addHandler(handler := _Notes())
    try:
        if sys.platform == "win32":
            return asyncio.run(work)
        import uvloop

        return uvloop.run(work)
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record) if OPTIONS.get().verbose else record.getMessage()
        output.note(f"{record.levelname.capitalize()}: {text}")
