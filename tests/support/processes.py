"""Starting programs for a test, and waiting for what they do."""

import asyncio
import contextlib
import inspect
import socket
import subprocess
import time

import psutil

PATIENCE = 90  # Only ever reached by a failing test, so it can be generous to a busy machine.


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for_port(port, process):
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        assert process.poll() is None, f"{process.args} exited with {process.returncode}"
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
            return
        time.sleep(0.05)
    raise TimeoutError(f"{process.args} never listened on port {port}")


@contextlib.contextmanager
def listening(command, port, **options):
    """Run `command` for the length of the block, which starts once it accepts connections."""
    with subprocess.Popen([str(part) for part in command], **options) as process:
        try:
            wait_for_port(port, process)
            yield process
        finally:
            process.terminate()
            try:
                process.wait(30)
            except subprocess.TimeoutExpired:
                process.kill()


async def eventually(check):
    """The first true value of `check`, a plain or async function."""
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        value = check()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        await asyncio.sleep(0.02)
    raise TimeoutError(f"{check} never held")


def running(pid):
    """A process that has ended and waits to be reaped does not count."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
