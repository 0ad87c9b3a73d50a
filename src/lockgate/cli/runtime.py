"""What a command runs in: the global options, the host, an event loop, signals and errors.

Nothing here imports Typer, so that `lockgate stdio` can start without it.
"""

import asyncio
import contextlib
import dataclasses
import gc
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar

import msgspec

from lockgate.cli import output
from lockgate.protocol import wire
from lockgate.protocol.errors import ConfigError, LockgateError, RpcError
from lockgate.protocol.text import using_config

if TYPE_CHECKING:
    from lockgate.audit import AuditLog
    from lockgate.config.files import Config
    from lockgate.host.core import Core
    from lockgate.model.caller import Caller
    from lockgate.store import Store

T = TypeVar("T")


class Options(NamedTuple):
    config: Path | None = None
    verbose: bool = False
    trace: bool = False


OPTIONS: ContextVar[Options] = ContextVar("options", default=Options())  # noqa: B039 (immutable)


def load_config() -> "Config":
    from lockgate.config import files

    return files.load(OPTIONS.get().config)


def open_core(
    *,
    locked: bool = False,
    serving: bool = False,
    agent: str | None = None,
    reviewing: bool = False,
) -> contextlib.AbstractAsyncContextManager["Core"]:
    """While `reviewing`, as for a lockfile in CI, the config's database is not needed."""
    from lockgate.host.core import Core

    # A gateway does not serve an editor's entries.
    extend = None if serving else _for_review if reviewing else with_editors
    config = OPTIONS.get().config
    return Core.open(
        config, locked=locked, serving=serving, trace=tracer(), extend=extend, agent=agent
    )


def require_named_store() -> None:
    """For `serve`: a replica must not fall back to SQLite, as ${DATABASE_URL:-} would have it."""
    config = load_config()
    if ":-" in (config.settings.store or "") and (unset := _unset_store(config)):
        problem = f"`store` needs {unset}. Without it, this replica would have a store of its own."
        raise ConfigError("store_url_invalid", problem, remedy="Set it, or leave `store` out.")


def _for_review(config: "Config") -> "Config":
    if unset := _unset_store(config):
        output.note(
            f"{unset} is not set, so this uses this machine's own store."
            " Only a lockfile takes an approval from here to the gateways.",
            "yellow",
        )
        settings = msgspec.structs.replace(config.settings, store=None)
        config = dataclasses.replace(config, settings=settings)
    return with_editors(config)


def _unset_store(config: "Config") -> str:
    """The variables that `store` lacks, if it comes to nothing without them."""
    from lockgate.config.variables import Expander, variables

    template = config.settings.store or ""
    with contextlib.suppress(ConfigError):
        if Expander(str(config.main_file.parent))(template):
            return ""
    return ", ".join(name for name in variables(template) if not os.environ.get(name))


def with_editors(config: "Config") -> "Config":
    from lockgate.discovery import wrapped

    return wrapped.in_config(config, Path.cwd())


@contextlib.asynccontextmanager
async def open_log() -> AsyncIterator[tuple["Store", "AuditLog"]]:
    """The store alone, which opens even when what it says of the servers is damaged."""
    from lockgate.audit import AuditLog
    from lockgate.store import Store

    config = load_config()
    async with contextlib.AsyncExitStack() as stack:
        store = await Store.of(config)
        stack.push_async_callback(store.close)
        audit = AuditLog(store, config)
        stack.push_async_callback(audit.close)
        yield store, audit


def caller_of(core: "Core", agent: str | None) -> "Caller":
    """The machine's own user, as one of the config's agents or with every server."""
    from lockgate.model.caller import Caller

    core.servers.require_agent(agent)
    return Caller(agent=agent)


@contextlib.contextmanager
def handling(
    handler: Callable[[int, Any], object] | signal.Handlers,
    numbers: Sequence[int] = (signal.SIGINT, signal.SIGTERM),
) -> Iterator[None]:
    """Give signals to `handler` within the block. Only the main thread hears any."""
    hears = threading.current_thread() is threading.main_thread()
    before = {it: signal.signal(it, handler) for it in numbers if hears}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


def _hangup() -> list[int]:
    """SIGHUP, unless it is ignored, as under nohup. A closing terminal can send it twice."""
    if sys.platform == "win32" or signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        return []
    return [signal.SIGHUP]


@contextlib.contextmanager
def stop_signal() -> Iterator[asyncio.Event]:
    """Set by SIGHUP, SIGTERM or Ctrl-C. One of the last two then cancels the block's task."""
    stop, loop, task = asyncio.Event(), asyncio.get_running_loop(), asyncio.current_task()

    def heard() -> None:
        if stop.is_set() and task:
            task.cancel()
        stop.set()

    with (
        handling(lambda *_: loop.call_soon_threadsafe(heard)),
        handling(lambda *_: loop.call_soon_threadsafe(stop.set), _hangup()),
    ):
        yield stop


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """For a gateway. Calls free their objects themselves, yet by default the cycle collector walks
    those in flight over and over: that was a quarter of a call's cost, and most of its p99.
    It now runs only while the heap grows, so the older generations must follow soon: a closed
    connection is a cycle, and thousands of them would pile up.
    The event loop also gets the interpreter back sooner from a thread that has a large message."""
    before, interval = gc.get_threshold(), sys.getswitchinterval()
    gc.set_threshold(50_000, 0, 0)
    sys.setswitchinterval(0.001)
    try:
        yield
    finally:
        gc.set_threshold(*before)
        sys.setswitchinterval(interval)


def take_stdout() -> int:
    """Whatever else prints must not land among the messages."""
    sink = os.dup(1)
    os.dup2(2, 1)
    return sink


def tracer() -> wire.Trace | None:
    return trace if OPTIONS.get().trace else None


def trace(direction: str, message: wire.Json) -> None:
    output.note(f"{direction} {wire.text(message)}", "dim")


def run(work: Coroutine[Any, Any, T]) -> T:
    """Run a command's coroutine, with Lockgate's log on stderr."""
    log = logging.getLogger("lockgate")
    level = log.level
    log.setLevel(logging.DEBUG if OPTIONS.get().verbose else logging.WARNING)
    log.addHandler(handler := _Notes())
    try:
        with using_config(OPTIONS.get().config):
            if sys.platform == "win32":
                return asyncio.run(_until_terminated(work))
            import uvloop

            return uvloop.run(_until_terminated(work))
    except asyncio.CancelledError:  # By a signal.
        raise SystemExit(130) from None
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def run_and_exit(config: str | None, work: Coroutine[Any, Any, None]) -> NoReturn:
    """For a command line that was read without Typer."""
    OPTIONS.set(Options(Path(config) if config else None))
    try:
        run(work)
    except Exception as error:
        raise SystemExit(report(error)) from None
    raise SystemExit(0)


async def _until_terminated(work: Coroutine[Any, Any, T]) -> T:
    """SIGTERM and SIGHUP cancel as Ctrl-C does, so a call is logged and its server is stopped."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task

    def terminate(number: int, _: object) -> None:
        # A second SIGTERM does not wait.
        signal.signal(number, signal.SIG_DFL if number == signal.SIGTERM else signal.SIG_IGN)
        loop.call_soon_threadsafe(task.cancel)

    with handling(terminate, [signal.SIGTERM, *_hangup()]):
        return await work


def report(error: Exception) -> int:
    """Say what went wrong, and return the exit status."""
    if OPTIONS.get().verbose:
        output.note("".join(traceback.format_exception(error)))
    if isinstance(error, LockgateError):
        output.problem(error)
        return error.exit_status
    if isinstance(error, RpcError):
        output.note(f"Error: {error.message} [{error.stable_code or error.code}]", "red")
    elif isinstance(error, OSError):
        output.note(f"Error: {error}", "red")
    else:
        output.note(f"Error: {error!r}", "red")
        output.note("This is a fault in Lockgate. `lockgate --verbose ...` shows where.")
    return 1


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # An error keeps its traceback: a fault that has passed cannot be rerun with --verbose.
        whole = OPTIONS.get().verbose or record.levelno >= logging.ERROR
        text = self.format(record) if whole else record.getMessage()
        output.note(f"{record.levelname.capitalize()}: {text}")
