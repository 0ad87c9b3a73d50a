"""The audit log, as the rest of Lockgate uses it.

1. `commit` returns only when its record is on disk. Commits that wait together share one sync.
2. `add` never waits. Its records are written within 100 ms or, while the database is away, kept
   in a bounded backlog; each is written once, and they keep their order.
"""

import asyncio
import contextlib
import functools
import logging
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import NamedTuple

from lockgate.audit import chain, charts, queries, rows
from lockgate.audit.append import Appender, Entry
from lockgate.audit.queries import Filter, Page, Run
from lockgate.config.files import Config
from lockgate.config.limits import DAY
from lockgate.model.record import Record
from lockgate.protocol.errors import StoreUnavailable
from lockgate.store import Store, Tx

log = logging.getLogger(__name__)

BATCH_SECONDS = 0.08
BATCH_RECORDS = 5000
RETRY_SECONDS = 0.25
FOLLOW_SECONDS = 0.2
PAGE = 500
# A short command never prunes: it may have been started with another config than the gateway's.
FIRST_PRUNE_SECONDS = 300
PRUNE_SECONDS = 3600

EVERYTHING = Filter()


class _Commit(NamedTuple):
    entry: Entry | None  # None only waits for the batch.
    also: Callable[[Tx], object] | None
    done: asyncio.Future[None]


class AuditLog:
    def __init__(self, store: Store, config: Config) -> None:
        self._store = store
        self._signer = chain.Signer(store.key("audit chain"))
        self._columns = rows.Columns(store.key("audit columns"))
        self._appender = Appender(secrets.token_hex(6), self._signer, self._columns)
        self._backlog: list[Entry] = []
        self._backlog_bytes = 0
        self._written = 0  # How many records have left the backlog.
        self._stuck = False  # The backlog's last write failed.
        self._commits: list[_Commit] = []
        self._due = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()
        self._tasks = [
            asyncio.create_task(self._keep_writing()),
            asyncio.create_task(self._keep_pruning()),
        ]
        self.configure(config)

    def configure(self, config: Config) -> None:
        self._limits = config.limits
        self._retention_days = config.settings.audit.retention_days

    # Writing

    @property
    def backlog(self) -> int:
        return len(self._backlog)

    @property
    def full(self) -> bool:
        return (
            len(self._backlog) >= self._limits.audit_backlog
            or self._backlog_bytes >= self._limits.audit_backlog_bytes
        )

    def add(self, record: Record) -> None:
        """Write a record soon. It is always kept, so ask `full` before taking on its work."""
        self._backlog.append(entry := self._entry(record))
        self._backlog_bytes += len(entry[1])
        if self._timer is None:
            self._timer = self._loop.call_later(BATCH_SECONDS, self._due.set)

    async def commit(self, record: Record, also: Callable[[Tx], object] | None = None) -> None:
        """Write a record now, in one transaction with `also`. If that raises, neither happens."""
        await self._join(self._entry(record), also)

    async def flush(self) -> None:
        """Return once everything that was added is on disk."""
        goal = self._written + len(self._backlog)
        while self._written < goal:
            await self._join(None, None)

    async def close(self) -> None:
        try:
            await self._join(None, None)
            await self.flush()
        except StoreUnavailable as error:
            if self._backlog:
                log.error("%d audit records were not written: %s", len(self._backlog), error)
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)

    def _entry(self, record: Record) -> Entry:
        body = rows.encode(record)
        if len(body) > self._limits.audit_arguments_bytes:
            record = rows.abridged(record, self._limits.audit_arguments_bytes)
            body = rows.encode(record)
        return record, body, self._columns.of(record)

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
                await self._write(self._backlog[:BATCH_RECORDS], commits)
        finally:
            for commit in (*commits, *self._commits):
                _settle(commit, _closed())

    async def _write(self, batch: list[Entry], commits: list[_Commit]) -> None:
        offset = self._written

        def work(tx: Tx) -> list[Exception | None]:
            errors = [commit.also and tx.attempt(commit.also) for commit in commits]
            passed = (commit for commit, error in zip(commits, errors, strict=True) if not error)
            self._appender.append(tx, batch, offset, [c.entry for c in passed if c.entry])
            return errors

        errors: Sequence[Exception | None] = [None] * len(commits)
        try:
            if batch or any(commit.entry for commit in commits):
                errors = await self._store.write(work)
        except Exception as error:
            if not isinstance(error, StoreUnavailable):
                log.exception("Writing the audit log failed")
            elif batch and not self._stuck:
                # A full or read-only database still answers, so nothing else would say this.
                log.warning("Audit records are waiting in memory. %s", error)
            self._stuck = bool(batch)
            errors = [error] * len(commits)
            if self._timer is None:
                self._timer = self._loop.call_later(RETRY_SECONDS, self._due.set)
        else:
            self._stuck = False
            del self._backlog[: len(batch)]
            self._written += len(batch)
            self._backlog_bytes -= sum(len(body) for _, body, _ in batch)
            if len(batch) == BATCH_RECORDS:
                self._due.set()
        for commit, outcome in zip(commits, errors, strict=True):
            _settle(commit, outcome)

    # Reading

    async def query(
        self,
        wanted: Filter = EVERYTHING,
        *,
        limit: int = 100,
        cursor: int | None = None,
        oldest_first: bool = False,
    ) -> Page[Record]:
        """One page of records, newest first unless told otherwise."""
        after, before = (cursor or 0, None) if oldest_first else (0, cursor)
        return await self._search(wanted, limit, after, before, oldest_first)

    async def export(
        self, wanted: Filter = EVERYTHING, *, last: int | None = None, follow: bool = False
    ) -> AsyncIterator[Record]:
        """Every match or the `last` few, oldest first; with `follow`, then each new one."""
        end = await self._store.report(lambda tx: queries.newest_id(tx.sql))
        position = 0
        if last is not None:
            position = await self._store.report(
                lambda tx: queries.before_last(tx.sql, self._columns, wanted, last, end)
            )
        while True:
            page = await self._search(wanted, PAGE, position, end + 1, True)
            for record in page.items:
                yield record
            if page.next is not None:
                position = page.next
            elif not follow:
                return
            else:
                position = end
                while end <= position:
                    await asyncio.sleep(FOLLOW_SECONDS)
                    with contextlib.suppress(StoreUnavailable):
                        end = await self._store.report(lambda tx: queries.newest_id(tx.sql))

    async def runs(
        self, wanted: Filter = EVERYTHING, *, limit: int = 50, cursor: int | None = None
    ) -> Page[Run]:
        """Runs, the last active first. They can be filtered by run, caller, agent and time."""
        return await self._store.report(
            lambda tx: queries.runs(tx.sql, self._columns, wanted, limit, cursor)
        )

    async def chart(self, wanted: Filter = EVERYTHING, *, points: int = 48) -> charts.Chart:
        """Calls over the filter's period, which by default is the last day."""
        until = time.time() if wanted.until is None else wanted.until
        since = until - DAY if wanted.since is None else wanted.since
        return await self._store.report(
            lambda tx: charts.chart(tx.sql, self._columns, wanted, since, until, points)
        )

    async def _search(
        self, wanted: Filter, limit: int, after: int, before: int | None, oldest_first: bool
    ) -> Page[Record]:
        return await self._store.report(
            lambda tx: queries.search(
                tx.sql,
                self._columns,
                wanted,
                limit,
                after=after,
                before=before,
                oldest_first=oldest_first,
            )
        )

    # Upkeep

    async def verify(self, kept: Sequence[chain.Head] = ()) -> chain.Verdict:
        """Check every record, and that the heads from an earlier check are still there."""
        while True:
            # A write transaction sees the bounds and the chains as of one moment.
            check = await self._store.write(
                lambda tx: chain.Verification(tx, self._signer, self._columns, kept)
            )
            while await self._store.report(check.step):
                pass
            verdict = await self._store.report(check.finish)
            if not await self._store.report(check.overtaken):
                return verdict

    async def prune(self) -> int:
        """Remove the records that are past retention, and say how many."""
        before = time.time() - self._retention_days * DAY
        some = functools.partial(chain.prune, signer=self._signer, before=before)
        total = 0
        while removed := await self._store.write(some):
            total += removed
            await asyncio.sleep(BATCH_SECONDS)  # Other processes' turn to write.
        return total

    async def _keep_pruning(self) -> None:
        await asyncio.sleep(FIRST_PRUNE_SECONDS)
        while True:
            with contextlib.suppress(StoreUnavailable):
                await self.prune()
            await asyncio.sleep(PRUNE_SECONDS)


def _settle(commit: _Commit, error: Exception | None) -> None:
    if commit.done.done():
        return
    if error:
        commit.done.set_exception(error)
    else:
        commit.done.set_result(None)


def _closed() -> StoreUnavailable:
    return StoreUnavailable("store_unavailable", "The audit log has been closed.")
