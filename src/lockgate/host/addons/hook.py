"""Running one hook of one addon. Whatever it does, it ends in time with a value or HookFailed."""

import asyncio
import contextlib
import inspect
import logging
import threading
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from lockgate.protocol.errors import ConfigError
from lockgate.protocol.text import one_line, visible

if TYPE_CHECKING:
    from lockgate.addons.interface import Addon


log = logging.getLogger(__name__)

T = TypeVar("T")

HOOKS = ("check", "result", "audit", "secret")
_THREADS = 32  # For each plain hook. One that hangs keeps its thread.


class HookFailed(Exception):
    """It has been logged. Its text is for the operator, and not for a caller."""


class Hook:
    def __init__(
        self, addon: "Addon", name: str, seconds: Callable[[], float], mask: Callable[[str], str]
    ) -> None:
        self.addon = type(addon).__name__
        self._name = name
        self._function = getattr(addon, name)
        self._seconds = seconds
        self._mask = mask
        self._threads = asyncio.Semaphore(_THREADS)

    async def run(self, *arguments: object, accept: Callable[[Any], T]) -> T:
        """`accept` converts what the hook returns, and raises if that is of the wrong kind."""
        seconds = self._seconds()
        # In a task of its own, so that a hook which ignores its cancellation delays nobody.
        task = asyncio.create_task(self._outcome(arguments))
        try:
            await asyncio.wait([task], timeout=seconds)
        finally:
            late = task.cancel()
        if late:
            raise self._failed(f"it took more than {seconds:g} s (`addon_seconds`)")
        value, error = task.result()
        if error is None:
            try:
                return accept(value)
            except Exception as wrong:
                error = wrong
        raise self._raised(error)

    async def _outcome(self, arguments: tuple[object, ...]) -> tuple[Any, BaseException | None]:
        try:
            if inspect.iscoroutinefunction(self._function):
                return await self._function(*arguments), None
            value, error = await self._in_thread(arguments)
            return await value if inspect.isawaitable(value) else value, error
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return None, error

    async def _in_thread(self, arguments: tuple[object, ...]) -> tuple[Any, BaseException | None]:
        """Not in an executor: Python would wait at its exit for a hook that hangs there."""
        loop = asyncio.get_running_loop()
        done: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()

        def finish(value: object, error: BaseException | None) -> None:
            self._threads.release()
            if not done.cancelled():
                done.set_result((value, error))

        def work() -> None:
            value = error = None
            try:
                value = self._function(*arguments)
            except BaseException as raised:
                error = raised
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(finish, value, error)

        await self._threads.acquire()
        threading.Thread(target=work, daemon=True).start()
        return await done

    def _raised(self, error: BaseException) -> HookFailed:
        cause = f"it raised {type(error).__name__}"
        if self._name != "secret":
            return self._failed(cause, "".join(traceback.format_exception(error)))
        if isinstance(error, ConfigError):
            return self._failed(error.message)
        # Without the error's text, which may hold a secret that the masker does not know yet.
        return self._failed(cause, "".join(traceback.format_tb(error.__traceback__)))

    def _failed(self, cause: str, details: str = "") -> HookFailed:
        problem = one_line(self._mask(f"The {self._name} hook of {self.addon} failed: {cause}"))
        log.error("%s", f"{problem}\n{visible(self._mask(details))}".rstrip())
        return HookFailed(problem)
