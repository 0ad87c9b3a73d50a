"""Descriptors that Lockgate itself has inherited. Each would be a way out of a sandbox."""

import asyncio
import contextlib
import os


def withhold() -> None:
    """From every later child. Python's own loop closes them in each, but uvloop does not."""
    if isinstance(asyncio.get_running_loop(), asyncio.BaseEventLoop):
        return
    for descriptor in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
        if descriptor > 2:
            with contextlib.suppress(OSError):  # It has just been closed.
                os.set_inheritable(descriptor, False)
