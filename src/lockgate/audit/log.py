"""The audit log, as the rest of Lockgate uses it: its writer, with queries and upkeep."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial

from lockgate.audit import chain, queries, retention, run_list
from lockgate.audit.cursors import Reader
from lockgate.audit.erasure import Erasure
from lockgate.audit.queries import Filter, Page
from lockgate.audit.run_list import Run
from lockgate.audit.writer import BATCH_SECONDS, Writer
from lockgate.config.files import Config
from lockgate.model.record import Record
from lockgate.protocol.errors import LockgateError, StoreUnavailable
from lockgate.store import Store, Tx
from lockgate.store.clock import steady_sleep

log = logging.getLogger(__name__)

FIRST_PRUNE_SECONDS = 300  # Also how long the clock must have been steady before each prune.
PRUNE_SECONDS = 3300

EVERYTHING = Filter()


class AuditLog(Writer):
    def __init__(
        self, store: Store, config: Config, stored: Callable[[list[Record]], None] = lambda _: None
    ) -> None:
        super().__init__(store, config, stored)
        self.reader = Reader(store, self._columns, self._bodies)
        self._tasks.append(asyncio.create_task(self._keep_pruning()))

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
        search = partial(queries.search, after=after, before=before, oldest_first=oldest_first)
        return await self._store.report(
            lambda tx: search(tx.sql, self._columns, self._bodies, wanted, limit)
        )

    async def export(self, wanted: Filter = EVERYTHING) -> AsyncIterator[Record]:
        """Every match, oldest first."""
        async for line in self.reader.latest(wanted, None, follow=False):
            yield line.record

    async def runs(
        self, wanted: Filter = EVERYTHING, *, limit: int = 50, cursor: int | None = None
    ) -> Page[Run]:
        """Runs, the last active first. They can be filtered by run, caller, agent and time."""
        return await self._store.report(
            lambda tx: run_list.runs(tx.sql, self._columns, self._bodies, wanted, limit, cursor)
        )

    # Maintenance

    async def verify(self, kept: Sequence[chain.Head] = ()) -> chain.Verdict:
        """Check every record, and that the heads from an earlier check are still there."""
        await self._store.check_files()
        while True:
            # Before the walk, so that a marker that becomes a record meanwhile is not missed.
            markers = await asyncio.to_thread(self._markers.others)
            check = await self._store.snapshot(
                lambda tx: chain.Verification(tx, self._signer, self._columns, self._bodies, kept)
            )
            while await self._store.report(check.step):
                pass
            verdict = await self._store.report(check.finish)
            if not await self._store.report(check.pruned_meanwhile):
                verdict.gaps += [it.gap for it in markers if it.gap not in verdict.gaps]
                return verdict

    async def prune(self) -> int:
        """Remove the records that are past retention, and say how many."""
        own = self._retention

        def some(tx: Tx) -> Record | None:
            pruned = retention.prune(tx, chain.Walk(tx, self._signer, self._bodies), own)
            if pruned.records:
                detail = pruned._asdict() | {"retention_days": own.days}
                record = Record(kind="config", outcome="pruned", detail=detail)
                self._append(tx, record)
                return record
            return None

        total = 0
        while record := await self._store.write(some):
            self._stored([record])
            total += record.detail["records"]
            await asyncio.sleep(BATCH_SECONDS)  # Lets other processes write.
        return total

    async def erase(self, user: str, *, by: str, also: Callable[[Tx], object] | None = None) -> int:
        """Erase the arguments and results of a user's calls, and say of how many records."""
        await self.flush()
        parts = self._signer, self._columns, self._bodies
        erasure = await self._store.snapshot(lambda tx: Erasure(tx, *parts, user, by))
        total = 0
        async for record in erasure.run(self._store, self._append, also):
            self._stored([record])
            total += record.detail["records"]
            await asyncio.sleep(BATCH_SECONDS)  # Lets other processes write.
        return total

    async def _keep_pruning(self) -> None:
        while True:
            await steady_sleep(FIRST_PRUNE_SECONDS)
            try:
                await self.prune()
            except StoreUnavailable:
                pass  # The next round tries again.
            except LockgateError as error:
                log.error("%s", error)
            self._chores_due = True
            await asyncio.sleep(PRUNE_SECONDS)
