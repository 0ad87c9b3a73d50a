"""What each run has read, as an index that all its processes share.

1. A result is only set aside. It is indexed later, on a thread: when a call needs the index, when
   the run pauses, or when the process ends.
2. Before a process hands over a result, the store says that it holds something. Whoever needs the
   index asks those processes to save what they hold, and waits for them.
3. Without the store a read still goes on. A call that needs the index does not.
"""

import asyncio
import contextlib
import secrets
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol, TypeVar

from msgspec import Struct

from lockgate.config.limits import INDEX_BYTES
from lockgate.host.calls import reading_records as records
from lockgate.host.calls.reading_records import DIGEST_BYTES, HEADS, Batch, Head, Saving
from lockgate.host.runtime import Runtime
from lockgate.policy import origins
from lockgate.policy.origins import OWN, Digests, Entry, Index, Source
from lockgate.protocol.errors import StoreUnavailable
from lockgate.protocol.wire import Json
from lockgate.store import Tx

T = TypeVar("T")

PAUSE_SECONDS = 30
_SWEEP_SECONDS = 2
_NOTICE_SECONDS = 0.25  # How long a result waits for a slow store.
_POLL_SECONDS = 0.01
_INLINE_CHARACTERS = 2048  # Work on less than this costs less than a trip to a thread.
_ASIDE_COST = 200  # Besides its text.
_UNSAVED_ENTRIES = 256
_RUNS_AT_ONCE = 100


class Run(Protocol):
    key: str
    id: str


class _Aside(Struct, gc=False):
    source: Source
    time: float
    texts: list[origins.Text]
    parties: Sequence[int]
    size: int


@dataclass(eq=False, slots=True)
class _Reading:
    """One run, as this process knows it."""

    key: str
    used: float = 0
    has_read: bool = False
    aside: deque[_Aside] = field(default_factory=deque)
    aside_size: int = 0
    unsaved: list[Entry] = field(default_factory=list)
    missed: Source | None = None
    index: Index | None = None  # Only once a call has needed it.
    index_id: str = ""
    loaded: int = 0  # The number of the first batch that the index lacks.
    notice: "asyncio.Task[None] | None" = None  # Tells the store that this process holds something.
    noticed: float = 0
    asked: int = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)  # To index, look or save.


@dataclass(eq=False)
class Readings:
    runtime: Runtime

    def __post_init__(self) -> None:
        self._runs: dict[tuple[str, str], _Reading] = {}
        self._holding: dict[str, _Reading] = {}  # By key, oldest first.
        self._aside_size = 0
        self.runtime.store.subscribe(records.SAVE, self._asked)
        self.runtime.background.repeat(_SWEEP_SECONDS, self.sweep)

    @cached_property
    def digests(self) -> Digests:
        return Digests(self.runtime.store.key("readings"))

    def expect(self, run: Run) -> None:
        """A call is about to be sent. The store is told while the server works."""
        self._hold(self._of(run))

    async def note(self, run: Run, source: Source, result: Json) -> None:
        reading = self._of(run)
        texts, whole = origins.texts(result, self.runtime.limits.indexed_result_bytes)
        reading.has_read = True
        if not whole and source.outside:
            reading.missed = reading.missed or source
        self._set_aside(reading, source, texts, ())
        if (notice := reading.notice) and not notice.done():
            left = reading.noticed + _NOTICE_SECONDS - time.monotonic()
            if left > 0 and self.runtime.store.reachable:
                await asyncio.wait([notice], timeout=left)

    def mark(self, run: Run, parties: list[int]) -> None:
        """These are the caller's own, unless a result held them earlier."""
        reading = self._of(run)
        if not (reading.index and all(map(reading.index.first, parties))):
            self._set_aside(reading, OWN, [], parties)

    async def has_read(self, run: Run) -> bool:
        reading, store = self._of(run), self.runtime.store
        if not reading.has_read and (head := await store.get(HEADS, reading.key)):
            reading.has_read |= bool(head.next or head.holders.keys() - {store.id})
        return reading.has_read

    async def look(self, run: Run, work: Callable[[Index], T], *, size: int) -> T:
        """Do `work`, on `size` characters, with the index of all that the run has read so far."""
        reading, store = self._of(run), self.runtime.store

        async def attempt(*, gathered: bool) -> tuple[T] | None:
            async with reading.turn:
                start = reading.loaded
                head, batches = await store.read(lambda tx: records.load(tx, reading.key, start))
                if not gathered and head.holders.keys() - {store.id}:
                    return None
                batches = [it for it in batches if not it.index or it.index != reading.index_id]
                small = not batches and size + reading.aside_size <= _INLINE_CHARACTERS
                aside = self._take(reading)

                def use() -> tuple[T]:
                    self._index(reading, aside)
                    return (work(self._loaded(reading, head, batches)),)

                return use() if small else await _on_a_thread(use)

        done = await attempt(gathered=False)
        while done is None:
            await self._gather(reading.key)
            done = await attempt(gathered=True)
        return done[0]

    async def sweep(self) -> None:
        """Save the runs that have paused, and those that hold too much."""
        paused, excess = time.monotonic() - PAUSE_SECONDS, self._aside_size - INDEX_BYTES // 2
        due = []
        for it in self._holding.values():
            if excess > 0 or it.used < paused or self._is_full(it):
                excess -= it.aside_size
                due.append(it)
        for start in range(0, len(due), _RUNS_AT_ONCE):
            await self._save(due[start : start + _RUNS_AT_ONCE])

    def expire(self) -> None:
        """Forget idle runs, and the indexes that there is no room for. The store has them."""
        oldest, room = time.monotonic() - self.runtime.limits.run_idle_seconds, INDEX_BYTES
        for place, it in sorted(self._runs.items(), key=lambda pair: -pair[1].used):
            if it.turn.locked():
                continue
            if it.used < oldest and it.key not in self._holding:
                del self._runs[place]
            elif it.index and (room := room - it.index.size * DIGEST_BYTES) < 0:
                it.index, it.index_id, it.loaded = None, "", 0

    async def close(self) -> None:
        deadline = time.monotonic() + self.runtime.limits.stop_seconds
        await self._save(list(self._holding.values())[::-1], deadline)

    def _of(self, run: Run) -> _Reading:
        if (reading := self._runs.get(place := (run.key, run.id))) is None:
            key = self.runtime.store.digest("\n".join(place).encode(errors="replace"))[:32]
            reading = self._runs[place] = _Reading(key)
        reading.used = time.monotonic()
        return reading

    def _set_aside(
        self, reading: _Reading, source: Source, texts: list[origins.Text], parties: Sequence[int]
    ) -> None:
        size, room = sum(map(len, texts)) + _ASIDE_COST, self.runtime.limits.indexed_run_bytes
        reading.aside.append(_Aside(source, time.time(), texts, parties, size))
        reading.aside_size += size
        self._aside_size += size
        while reading.aside and (reading.aside_size > room or self._aside_size > INDEX_BYTES):
            oldest = reading.aside.popleft()
            reading.aside_size -= oldest.size
            self._aside_size -= oldest.size
            if oldest.source.outside:
                reading.missed = reading.missed or oldest.source
        self._hold(reading)

    def _hold(self, reading: _Reading) -> None:
        if reading.notice is None:
            self._holding[reading.key] = reading
            reading.notice = self.runtime.spawn(self._tell(reading))
            reading.noticed = time.monotonic()

    async def _tell(self, reading: _Reading) -> None:
        store = self.runtime.store
        try:
            await store.write(lambda tx: records.hold(tx, reading.key, store.id))
        except StoreUnavailable:
            reading.notice = None

    def _is_full(self, reading: _Reading) -> bool:
        size = sum(it.size for it in reading.unsaved) * DIGEST_BYTES
        limit = self.runtime.limits.indexed_run_bytes // 4
        return len(reading.unsaved) >= _UNSAVED_ENTRIES or size >= limit

    def _take(self, reading: _Reading) -> deque[_Aside]:
        aside, reading.aside = reading.aside, deque()
        self._aside_size -= reading.aside_size
        reading.aside_size = 0
        return aside

    def _index(self, reading: _Reading, aside: deque[_Aside], deadline: float = 0) -> None:
        for it in aside:
            if not it.texts:
                entry = Entry(it.source, it.time, it.parties, ())
            elif deadline and time.monotonic() > deadline:
                reading.missed = reading.missed or (it.source if it.source.outside else None)
                continue
            else:
                entry = self.digests.entry(it.source, it.time, it.texts)
            reading.unsaved.append(entry)
            if reading.index:
                reading.index.add(entry)

    def _loaded(self, reading: _Reading, head: Head, batches: list[Batch]) -> Index:
        entries = [entry for batch in batches for entry in batch.entries()]
        if reading.index is None:
            reading.index = Index(self.runtime.limits.indexed_run_bytes // DIGEST_BYTES)
            reading.index_id = secrets.token_hex(8)
            entries += reading.unsaved
        for entry in entries:
            reading.index.add(entry)
        reading.loaded = head.next
        reading.index.missed = reading.index.missed or head.missed or reading.missed
        return reading.index

    async def _gather(self, key: str) -> None:
        """Have the other processes save what they hold of a run."""
        store = self.runtime.store
        asked = await store.write(lambda tx: records.ask(tx, key, store.id))
        deadline = time.monotonic() + self.runtime.limits.relay_seconds
        while (head := await store.get(HEADS, key)) and head.behind(asked, store.id):
            if time.monotonic() > deadline:
                return await store.write(lambda tx: records.give_up(tx, key, asked, store.id))
            await asyncio.sleep(_POLL_SECONDS)
        return None

    def _asked(self, event: Json) -> None:
        if event["by"] != self.runtime.store.id and (reading := self._holding.get(event["key"])):
            reading.asked = max(reading.asked, event["asked"])
            self.runtime.spawn(self._save([reading]))

    async def _save(self, readings: list[_Reading], deadline: float = 0) -> None:
        store, room = self.runtime.store, self.runtime.limits.indexed_run_bytes
        async with contextlib.AsyncExitStack() as turns:
            for it in readings:
                await turns.enter_async_context(it.turn)
            taken = [(it, it.asked, self._take(it)) for it in readings if it.key in self._holding]
            if not taken:
                return

            def index() -> None:
                for it, _, aside in taken:
                    self._index(it, aside, deadline)

            await _on_a_thread(index)
            savings = []
            for it, asked, _ in taken:
                met = asked if it.aside else None  # More may have come meanwhile.
                savings.append(Saving(it.key, it.index_id, it.unsaved, it.missed, met))
                if met is None:  # The next notice is written after this.
                    it.notice = None

            def write(tx: Tx) -> None:
                for saving in savings:
                    records.save(tx, saving, store.id, room)

            with contextlib.suppress(StoreUnavailable):
                await store.write(write)
                for it, _, _ in taken:
                    it.unsaved = []
                    if it.notice is None and not it.aside:
                        del self._holding[it.key]


async def _on_a_thread(work: Callable[[], T]) -> T:
    """If it is cancelled, it waits: the work changes what its caller's lock protects."""
    done = asyncio.get_running_loop().run_in_executor(None, work)
    try:
        return await asyncio.shield(done)
    except asyncio.CancelledError:
        await asyncio.wait([done])
        raise
