"""Writing the audit log.

1. `commit` returns only when its record is on disk. Commits that wait together share one sync.
2. `add` never waits. Its records are written within 100 ms or, while the database is down, kept
   in a bounded backlog; each is written once, and they keep their order.
3. A call that outlasts a batch is written as `sent`, so that a kill does not hide it.
4. Records that could not be written leave a gap that `verify` reports.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from lockgate.audit import chain, gaps, refusals, retention, rows
from lockgate.audit.append import Appender, Entry
from lockgate.audit.bodies import Bodies, Retention
from lockgate.config.files import Config
from lockgate.config.limits import DAY
from lockgate.model.record import Record
from lockgate.protocol.errors import StoreUnavailable
from lockgate.store import Store, Tx

log = logging.getLogger(__name__)

BATCH_SECONDS = 0.08
BATCH_RECORDS = 5000
_ENTRIES_AT_ONCE = 64  # Until then, ended calls count for the backlog, but not their bytes.
RETRY_SECONDS = 0.25


class _Commit(NamedTuple):
    entry: Entry | None  # None only waits for the batch.
    also: Callable[[Tx], object] | None
    done: asyncio.Future[None]


class Writer:
    def __init__(
        self, store: Store, config: Config, stored: Callable[[list[Record]], None]
    ) -> None:
        self._stored = stored  # Told of records once they are on disk.
        self._store = store
        self._signer = chain.Signer(store.key("audit chain"))
        self._columns = rows.Columns(store.key("audit columns"))
        self._bodies = Bodies(store.key("audit records"))
        writer = secrets.token_hex(6)
        self._appender = Appender(writer, self._signer, self._columns, self._bodies)
        self._markers = gaps.Markers(store, writer)
        self._allowance = refusals.Allowance()
        self._under_way: dict[str, tuple[float, Record]] = {}  # By call, oldest first.
        self._shown_as_sent: set[str] = set()
        self._slow_timer: asyncio.TimerHandle | None = None
        self._dropped: gaps.Gap | None = None  # Refusals for which the backlog had no room.
        self._backlog: list[Entry] = []
        self._backlog_bytes = 0
        # Calls that have just ended. Their entries cost much less when they are made together.
        self._ended: list[Record] = []
        self._written = 0  # How many records have left the backlog.
        self.failing = False  # The last write failed.
        self._warned = False
        self._commits: list[_Commit] = []
        self._due = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()
        self._tasks = [asyncio.create_task(self._keep_writing())]
        self.configure(config)

    def configure(self, config: Config) -> None:
        self._limits = config.limits
        self._chores_due = True  # The next write declares the retention and looks for gaps.
        name = self._store.digest(b"config " + bytes(config.main_file))[:12]
        self._retention = Retention(name, config.settings.audit.retention_days)

    @property
    def backlog(self) -> int:
        return len(self._backlog) + len(self._ended)

    @property
    def full(self) -> bool:
        if len(self._ended) >= _ENTRIES_AT_ONCE or (self._ended and self.failing):
            self._enter_ended()
        return (
            len(self._backlog) + len(self._ended) >= self._limits.audit_backlog
            or self._backlog_bytes >= self._limits.audit_backlog_bytes
        )

    def require_room(self) -> None:
        """Raise unless another call's record can be written, now or later."""
        self._store.require_present()
        if self.full:
            problem = "The audit log cannot be written, and its backlog is full"
            raise StoreUnavailable("audit_backlog_full", problem, stage="admit")

    def begin(self, record: Record) -> None:
        """Admit a call that needs no commit. `add` or `withdraw` must follow."""
        self.require_room()
        self._under_way[record.call] = (time.monotonic(), record)
        if self._slow_timer is None:
            self._slow_timer = self._loop.call_later(BATCH_SECONDS, self._note_slow_calls)

    def withdraw(self, record: Record) -> bool:
        """Forget a call that has begun. False if it is in the log, and so needs an outcome."""
        self._under_way.pop(record.call, None)
        return record.call not in self._shown_as_sent

    def add(self, record: Record, *, admitted: bool = True) -> None:
        """Write a record soon. While the backlog is full, one not admitted is only counted."""
        if self._under_way.pop(record.call, None):
            self._ended.append(record)
            self._write_soon()
            return
        if record.call in self._shown_as_sent:
            self._shown_as_sent.remove(record.call)
        elif not admitted and self.full:
            self._count_as_dropped(record)
            return
        self._queue(record)

    def _queue(self, record: Record) -> None:
        self._enter_ended()
        self._enter(record)
        self._write_soon()

    def _enter_ended(self) -> None:
        ended, self._ended = self._ended, []
        for record in ended:
            try:
                self._enter(record)
            except Exception:  # Its caller has gone, and nobody else must fail for it.
                log.exception("A call's audit record could not be made")
                self._count_as_dropped(record)

    def _enter(self, record: Record) -> None:
        self._backlog.append(entry := self._entry(record))
        self._backlog_bytes += entry[3]

    def _count_as_dropped(self, record: Record) -> None:
        so_far = self._dropped or gaps.Gap(record.time, 0)
        self._dropped = replace(so_far, records=so_far.records + 1)

    def _write_soon(self) -> None:
        if self._timer is None:
            self._timer = self._loop.call_later(BATCH_SECONDS, self._due.set)

    def _note_slow_calls(self) -> None:
        self._slow_timer, now = None, time.monotonic()
        for call, (began, record) in list(self._under_way.items()):
            # While nothing can be written, these would only fill the backlog sooner.
            left = RETRY_SECONDS if self.failing else began + BATCH_SECONDS - now
            if left > 0:
                # No sooner than this, or a busy gateway would have a timer for every call.
                wait = max(left, BATCH_SECONDS / 4)
                self._slow_timer = self._loop.call_later(wait, self._note_slow_calls)
                return
            del self._under_way[call]
            self._shown_as_sent.add(call)
            self._queue(replace(record, outcome=rows.INTENT))

    async def commit(self, record: Record, also: Callable[[Tx], object] | None = None) -> None:
        """Write a record now, in one transaction with `also`. If that raises, neither happens."""
        await self._join(self._entry(record), also)

    async def flush(self) -> None:
        """Return once everything that was added is on disk."""
        self._enter_ended()
        goal = self._written + len(self._backlog)
        while self._written < goal:
            await self._join(None, None)

    async def close(self) -> None:
        """Raises StoreUnavailable if records are lost."""
        if self._tasks[0].done():
            return
        try:
            await self._join(None, None)
            while self.backlog:
                await self.flush()
        except StoreUnavailable as error:
            if lost := self._unwritten():
                raise StoreUnavailable(
                    "audit_records_lost",
                    f"Audit records were not written: {lost.records}. {error.message}",
                    endpoint=error.endpoint,
                    remedy=error.remedy,
                ) from None
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)
            if lost := self._unwritten():
                self._markers.mark(lost, final=True)

    def _unwritten(self) -> gaps.Gap | None:
        self._enter_ended()
        if not self._backlog:
            return self._dropped
        dropped = self._dropped.records if self._dropped else 0
        return gaps.Gap(self._backlog[0][0].time, len(self._backlog) + dropped)

    def _entry(self, record: Record) -> Entry:
        body = self._bodies.of(record, self._retention)
        size, limit = body.size, self._limits.audit_arguments_bytes
        refused = record.outcome == rows.REFUSED and size > refusals.SHORT_BYTES
        if refused and not self._allowance.take(record, min(size, limit)):
            limit = min(limit, refusals.SHORT_BYTES)
        if size > limit:
            record = rows.truncated(record, limit)
            body = self._bodies.of(record, self._retention)
            size = body.size
        return record, body, self._columns.of(record), size

    async def _join(self, entry: Entry | None, also: Callable[[Tx], object] | None) -> None:
        if self._tasks[0].done():
            raise _closed()
        done = self._loop.create_future()
        self._commits.append(_Commit(entry, also, done))
        self._due.set()
        await done

    async def _keep_writing(self) -> None:
        commits: list[_Commit] = []
        try:
            while True:
                await self._due.wait()
                self._due.clear()
                if self._timer:
                    self._timer.cancel()
                    self._timer = None
                commits = [commit for commit in self._commits if not commit.done.cancelled()]
                self._commits = []
                self._enter_ended()
                await self._write(self._backlog[:BATCH_RECORDS], commits)
        finally:
            for commit in (*commits, *self._commits):
                _resolve(commit, _closed())

    async def _write(self, batch: list[Entry], commits: list[_Commit]) -> None:
        offset, own = self._written, self._retention
        # After a failure they also tell whether the store takes writes again.
        chores = self.failing or self._chores_due
        noted: list[gaps.Marker] = []

        def work(tx: Tx) -> list[Exception | None]:
            errors = [commit.also and tx.attempt(commit.also) for commit in commits]
            passed = (commit for commit, error in zip(commits, errors, strict=True) if not error)
            if chores:
                retention.declare(tx, own)
                noted.extend(self._note_gaps(tx))
            self._appender.append(tx, batch, offset, [c.entry for c in passed if c.entry])
            return errors

        errors: Sequence[Exception | None] = [None] * len(commits)
        try:
            if batch or any(commit.entry for commit in commits) or (self.failing and not commits):
                errors = await self._store.write(work)
                if chores and own == self._retention:
                    self._chores_due = False
                self._succeeded(batch, noted)
                urgent = (
                    c.entry for c, e in zip(commits, errors, strict=True) if c.entry and not e
                )
                self._stored(
                    [it.gap.record() for it in noted] + [it[0] for it in (*batch, *urgent)]
                )
        except Exception as error:
            errors = [error] * len(commits)
            self._failed(error)
        if self.failing and self._timer is None:
            self._timer = self._loop.call_later(RETRY_SECONDS, self._due.set)
        for commit, outcome in zip(commits, errors, strict=True):
            _resolve(commit, outcome)

    def _succeeded(self, batch: list[Entry], noted: list[gaps.Marker]) -> None:
        self.failing = self._warned = False
        del self._backlog[: len(batch)]
        self._written += len(batch)
        self._backlog_bytes -= sum(size for _, _, _, size in batch)
        for marker in noted:
            gaps.remove(marker.path)
        if self._dropped:
            self._queue(self._dropped.record())
            self._dropped = None
        if len(batch) == BATCH_RECORDS:
            self._due.set()
        else:
            self._markers.clear()

    def _failed(self, error: Exception) -> None:
        self.failing = True
        if not isinstance(error, StoreUnavailable):
            log.error("Writing the audit log failed", exc_info=error)
        elif self._backlog and not self._warned:
            # A full or read-only database still answers, so nothing else would say this.
            log.warning("Audit records are waiting in memory. %s", error)
            self._warned = True
        if waiting := self._unwritten():
            self._markers.mark(waiting)

    def _append(self, tx: Tx, record: Record) -> None:
        self._appender.append(tx, [], 0, [self._entry(record)])

    def _note_gaps(self, tx: Tx) -> list[gaps.Marker]:
        """Record what ended processes could not write, and return their markers."""
        ended = [marker for marker in self._markers.others() if marker.final]
        for marker in ended:
            if tx.add(gaps.NOTED, marker.path.stem, True, expires=time.time() + DAY):
                self._append(tx, marker.gap.record())
        return ended


def _resolve(commit: _Commit, error: Exception | None) -> None:
    if commit.done.done():
        return
    if error:
        commit.done.set_exception(error)
    else:
        commit.done.set_result(None)


def _closed() -> StoreUnavailable:
    return StoreUnavailable("store_unavailable", "The audit log has been closed.")
