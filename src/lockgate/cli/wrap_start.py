"""Starting `lockgate wrap`. As for `lockgate stdio`, a valid command line does without Typer."""

import dataclasses
import logging
import os
import sys
from pathlib import Path

from lockgate.cli.imports import without_collections
from lockgate.cli.runtime import OPTIONS, run_and_exit, stop_signal, take_stdout, tracer
from lockgate.config import wrapline
from lockgate.config.files import Config
from lockgate.config.wrapline import WrapLine
from lockgate.discovery import wrapped
from lockgate.host import editor_process
from lockgate.host.base import Base
from lockgate.host.reloading import ConfigFiles, Extend
from lockgate.model.caller import Caller

log = logging.getLogger(__name__)

# Where editors name the open project, for those that start a server in another folder.
_PROJECT_VARIABLES = ("CLAUDE_PROJECT_DIR", "WORKSPACE_FOLDER_PATHS")
_M_ARENA_MAX = -8  # See mallopt(3).


def run_if_plain(words: list[str]) -> None:
    """Run a valid `wrap` and exit. Return for anything else."""
    if line := wrapline.parse(words):
        run_and_exit(line.config, serve(line))


async def serve(line: WrapLine) -> None:
    _share_one_heap()
    sink, editor, explicit = take_stdout(), editor_process.find("wrap"), OPTIONS.get().config
    extend = _only(line, explicit and explicit.resolve(), editor.folder)
    files = ConfigFiles(explicit, Path.cwd(), locked=False, extend=extend)
    with stop_signal() as stop:
        async with Base.open(files, serving=True, trace=tracer()) as base:
            server = base.servers.named(line.server or next(iter(base.servers)))
            if not server.usable:
                log.warning("%s", server.refusal())
            await base.starter.early.begin(server)
            with without_collections():  # While the server starts.
                from lockgate.gateway.pipes import Pipes
                from lockgate.gateway.wrap import WrapServer
                from lockgate.host.core import Core
            async with Core.on(base) as core:
                pipes, caller = Pipes(0, sink, core.config.limits), Caller(run=editor.run)
                await WrapServer(core, server, caller, line.consent, pipes, tracer()).serve(stop)


def _share_one_heap() -> None:
    """glibc gives each thread a heap that keeps what was freed, and ten of us run at once."""
    if sys.platform == "linux":
        import ctypes

        if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
            mallopt(_M_ARENA_MAX, 1)


def _only(line: WrapLine, explicit: Path | None, editor_folder: Path | None) -> Extend:
    """The entry is looked up once: this process goes on serving what it was started for."""
    if line.server:
        return lambda config: dataclasses.replace(config, only=line.server)
    cwd = Path.cwd()
    named = (Path(os.environ[name]) for name in _PROJECT_VARIABLES if os.environ.get(name))
    entries = wrapped.scan(filter(None, (cwd, *named, editor_folder)), explicit)
    own = wrapped.identify(line, editor_process.own_environment(), cwd, entries)
    everything = (*wrapped.declare_all(entries, cwd), own)

    def extend(config: Config) -> Config:
        assert own.wrapped
        return dataclasses.replace(config, wrapped=everything, only=own.wrapped.identity)

    return extend
