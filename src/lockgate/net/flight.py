"""Large messages: one bound on their bytes in this process, and one thread for the work on them.

1. A request has a share, which holds its body and its result until its client has been answered.
2. A message is read on only when there is room for it, so that its sender waits meanwhile.
   Small messages are not counted, and never wait.
3. One user gets half the room. One body and one result may pass each bound, or messages that
   have half arrived would wait for each other for ever.
4. The user who holds most counts for only that half, so nobody alone can keep others out.
"""

import asyncio
import gc
import time
from collections import Counter
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import NamedTuple, TypeVar, TypeVarTuple
from weakref import WeakValueDictionary

from lockgate.config.limits import SMALL_MESSAGE_BYTES, Limits

T = TypeVar("T")
Args = TypeVarTuple("Args")

BODY = "body"  # Names the request's own message. Any other is a result.
_INLINE_BYTES = 256 * 1024  # Work on less than this takes a few milliseconds at most.
_VALUE_BYTES = 32  # About what a decoded value takes in memory, besides its text.
_IN_THE_WAY_SECONDS = 5  # How long a user who does not read may hold up a stream that others share.
_LOOK_SECONDS = 1

InTheWay = Callable[[], bool] | None  # Whether other users' messages are behind this one.


class NoRoom(Exception):
    """A message has waited as long as it may."""


class Share:
    """One request's part of the bound. It is the current one within a `with` block."""

    def __init__(self, flight: "Flight | None", user: str = "") -> None:
        self.flight = flight  # None once the request has ended. Tasks that it began may live on.
        self.user = user
        self.size = 0
        self.messages: dict[Hashable, int] = {}

    def __enter__(self) -> "Share":
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)
        flight, self.flight = self.flight, None
        if flight and self.messages:
            flight.release(self)
            self.messages.clear()  # A call refers to its share, and would live until a collection.

    async def hold(self, message: Hashable, size: int, in_the_way: InTheWay = None) -> None:
        """Wait until a message may grow to this size. Raises NoRoom."""
        if size > SMALL_MESSAGE_BYTES and self.flight:
            more = size - self.messages.setdefault(message, 0)
            if more > 0:
                await self.flight.take(self, more, message == BODY, in_the_way)
                self.messages[message] = size

    async def work(self, function: Callable[[*Args], T], *args: *Args) -> T:
        """Call a function on this request's messages: off the event loop if they are large."""
        if self.size <= _INLINE_BYTES or not self.flight:
            return function(*args)
        return await self.flight.work(self.user, function, *args)


NO_SHARE = Share(None)
_current = ContextVar("share", default=NO_SHARE)
current = _current.get
_thread = ThreadPoolExecutor(1, "lockgate-large")  # More would only compete with the event loop.


def decoded_size(data: bytes) -> int:
    """About what this JSON holds of the memory once it is decoded."""
    return len(data) + _VALUE_BYTES * data.count(b",")


def _uncollected(function: Callable[[*Args], T], *args: *Args) -> T:
    """The cycle collector would walk a growing value again and again, while no other call moves."""
    if not gc.isenabled():
        return function(*args)
    gc.disable()
    try:
        return function(*args)
    finally:
        gc.enable()


class _Waiter(NamedTuple):
    share: Share
    size: int
    is_body: bool
    granted: asyncio.Future[None]


class Flight:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.total = 0
        self._held: Counter[str] = Counter()
        # Who has passed a bound: by its user, or None for the whole, and whether with a body.
        self._past: dict[tuple[str | None, bool], Share] = {}
        self._waiters: list[_Waiter] = []
        self._moved = 0.0  # When one of them last got room.
        self._stuck: dict[str, float] = {}  # Since when a user has been in the way.
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def take(self, share: Share, size: int, is_body: bool, in_the_way: InTheWay) -> None:
        if self._grant(share, size, is_body):
            return
        waiter = _Waiter(share, size, is_body, asyncio.get_running_loop().create_future())
        self._waiters.append(waiter)
        try:
            began = time.monotonic()
            while not waiter.granted.done():
                if (left := self._deadline(waiter, began, in_the_way) - time.monotonic()) <= 0:
                    raise NoRoom
                await asyncio.wait([waiter.granted], timeout=min(left, _LOOK_SECONDS))
        finally:
            self._waiters.remove(waiter)

    def release(self, share: Share) -> None:
        self.total -= share.size
        self._held[share.user] -= share.size
        if not self._held[share.user]:
            del self._held[share.user]
            self._stuck.pop(share.user, None)
        if self._past:
            self._past = {bound: it for bound, it in self._past.items() if it is not share}
        if not self._waiters:
            return
        # First the users who hold least, and of their messages those that have come furthest.
        for it in sorted(self._waiters, key=lambda it: (self._held[it.share.user], -it.share.size)):
            if not it.granted.done() and (not it.share.flight or self._grant(*it[:3])):
                it.granted.set_result(None)
                self._moved = time.monotonic()

    async def work(self, user: str, function: Callable[[*Args], T], *args: *Args) -> T:
        """Each user has one job at the thread at a time, so users take turns."""
        async with self._turns.setdefault(user, asyncio.Lock()):
            loop, run = asyncio.get_running_loop(), copy_context().run
            return await loop.run_in_executor(_thread, run, _uncollected, function, *args)

    def _deadline(self, waiter: _Waiter, began: float, in_the_way: InTheWay) -> float:
        # A result's call has run, so it waits for as long as the queue moves.
        since = began if waiter.is_body else max(began, self._moved)
        deadline, user = since + self.limits.bytes_wait_seconds, waiter.share.user
        if in_the_way and self._held[user] > self.limits.bytes_in_flight // 2 and in_the_way():
            stuck = self._stuck.setdefault(user, time.monotonic())
            return min(deadline, stuck + _IN_THE_WAY_SECONDS)
        return deadline

    def _grant(self, share: Share, size: int, is_body: bool) -> bool:
        user, limit = share.user, self.limits.bytes_in_flight
        passed: list[tuple[str | None, bool]] = []
        held = self._held[user] + size
        if held > limit // 2 and self._past.get((None, is_body)) is not share:
            passed.append((user, is_body))
        if self.total + size > limit:
            if len(share.messages) > 2:  # A batch, whose results have no end.
                return False
            most = max([held, *(self._held[it.user] for it in self._past.values())])
            if self.total + size - max(0, most - limit // 2) > limit:
                passed.append((None, is_body))
        if any(self._past.get(bound, share) is not share for bound in passed):
            return False
        self._past |= dict.fromkeys(passed, share)
        share.size += size
        self.total += size
        self._held[user] = held
        if not is_body:
            self._stuck.pop(user, None)
        return True
