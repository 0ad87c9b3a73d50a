"""Asking the person at the terminal. Without one, a question is an error and never a wait."""

import asyncio
import contextlib
import getpass
import io
import signal
import sys
import threading

from lockgate.cli.runtime import handling
from lockgate.protocol.errors import ConfigError
from lockgate.protocol.text import one_line


def interactive() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()


async def confirm(question: str, *, otherwise: str) -> bool:
    """No, unless they say yes. `otherwise` tells someone without a terminal what to do instead."""
    while True:
        answer = (await ask(f"{question} [y/N]", otherwise=otherwise)).strip().lower()
        if answer in ("", "y", "yes", "n", "no"):
            return answer.startswith("y")


async def ask(question: str, *, otherwise: str, hidden: bool = False) -> str:
    """One line of text. Raises EOFError when the input ends."""
    if not interactive():
        problem = f"There is no terminal on which to ask: {one_line(question)}"
        raise ConfigError("no_terminal", problem, remedy=otherwise)
    if hidden:  # On this thread, so that Ctrl-C turns the terminal's echo back on.
        with handling(signal.default_int_handler):
            return getpass.getpass(one_line(question) + " ", sys.stderr)
    print(one_line(question), end=" ", file=sys.stderr, flush=True)
    return await _read_in_background()


def piped(limit: int) -> bytes:
    """All of stdin, or one byte more than `limit`."""
    with handling(signal.SIG_DFL):  # The loop is blocked, and would not notice a cancellation.
        return sys.stdin.buffer.read(limit + 1)


def _read() -> str:
    # Unbuffered, since a thread that waits inside a buffered reader blocks the interpreter's exit.
    with io.FileIO(sys.stdin.fileno(), closefd=False) as terminal:
        if not (typed := terminal.readline()):
            raise EOFError
    return typed.decode(sys.stdin.encoding, "replace").rstrip("\r\n")


async def _read_in_background() -> str:
    """Keeps connections alive meanwhile. A daemon thread, so that Ctrl-C need not wait for it."""
    loop = asyncio.get_running_loop()
    answers: asyncio.Queue[str | None] = asyncio.Queue()

    def work() -> None:
        answer = None
        with contextlib.suppress(EOFError, OSError):
            answer = _read()
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(answers.put_nowait, answer)

    threading.Thread(target=work, daemon=True).start()
    if (answer := await answers.get()) is None:
        raise EOFError
    return answer
