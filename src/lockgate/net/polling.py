"""Waiting with a limit, which is no error to reach."""

import asyncio
import contextlib
import time
from collections.abc import Callable


async def wait_until_set(event: asyncio.Event, seconds: float | None) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


async def wait_while(busy: Callable[[], object], seconds: float) -> None:
    """For what sends no event, such as the end of a drain."""
    deadline = time.monotonic() + seconds
    while busy() and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
