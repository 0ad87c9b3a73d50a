"""Long-lived HTTP responses: a modern subscriptions/listen, and a legacy session's GET stream.

A stream lasts only as long as its caller's credentials and its session do, and ends cleanly when
the gateway drains, so that the client opens another on the next replica.
"""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator

from lockgate.gateway import descriptors
from lockgate.gateway.common import overloaded, refusal
from lockgate.gateway.legacy import Changes
from lockgate.host.core import Core
from lockgate.net.polling import wait_until_set
from lockgate.protocol.errors import RpcError, StoreUnavailable

log = logging.getLogger(__name__)


class OpenStream:
    def __init__(self, seconds: float) -> None:
        self.changes: Changes | None = None  # A legacy stream's.
        self._seconds = seconds
        self._wake = asyncio.Event()
        self._ended = False

    def wake(self) -> None:
        self._wake.set()

    def end(self) -> None:
        self._ended = True
        self.wake()

    async def wait_while(self, valid: Callable[[], Awaitable[bool]]) -> None:
        """Wait until `valid` returns False or is refused. It is called regularly and on `wake`."""
        while True:
            await wait_until_set(self._wake, self._seconds)
            self._wake.clear()
            try:
                if self._ended or not await valid():
                    return
            except StoreUnavailable as error:
                log.debug("A stream could not be checked, and stays open: %s", error)
            except RpcError as error:
                if error.status != 503:
                    return


class Streams:
    def __init__(self, core: Core) -> None:
        self.count = 0
        self._core = core
        self._by_session: dict[str, set[OpenStream]] = {}  # Modern ones are under "".
        self._draining = False

    @contextlib.contextmanager
    def open(self, session: str = "") -> Iterator[OpenStream]:
        limits = self._core.config.limits
        if self._draining:
            raise refusal(503, "draining", "The gateway is stopping")
        if self.count >= limits.streams or not descriptors.admits_stream(self.count):
            raise overloaded(f"{self.count} streams")
        same = self._by_session.setdefault(session, set())
        same.add(stream := OpenStream(limits.keep_alive_seconds))
        self.count += 1
        try:
            yield stream
        finally:
            self.count -= 1
            same.remove(stream)
            if not same:
                del self._by_session[session]

    def of(self, session: str | None) -> list[OpenStream]:
        """A session's streams on this replica, or all streams."""
        if session is None:
            return [stream for same in self._by_session.values() for stream in same]
        return list(self._by_session.get(session, ()))

    def wake(self, session: str | None) -> None:
        for stream in self.of(session):
            stream.wake()

    def drain(self) -> None:
        self._draining = True
        for stream in self.of(None):
            stream.end()
