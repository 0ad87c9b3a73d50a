"""The store.

1. Write transactions run one at a time over all processes, exactly once, and are on disk when
   they return. One that raises StoreUnavailable may still have been committed.
2. An event is delivered only if its transaction was committed.
3. No database call is made on the event loop.
4. Opening a store that is up to date, reading it and being idle take no write lock.
"""

import asyncio
import contextlib
import hashlib
import hmac
import logging
import secrets
import time
import weakref
from collections.abc import AsyncIterator, Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec

from lockgate.config.files import Config, data_folder
from lockgate.config.limits import SEALING_KEY_SECONDS
from lockgate.config.variables import Expander
from lockgate.protocol.errors import ConfigError, LockgateError, StoreUnavailable
from lockgate.protocol.wire import Json
from lockgate.store import events, keys
from lockgate.store.clock import steady_sleep
from lockgate.store.database import Connection, Database, Worker, transaction
from lockgate.store.opening import Opened, open_store, scrub
from lockgate.store.records import Table, Tx
from lockgate.store.sealing import SCHEDULE, Schedule, Sealer, rotate
from lockgate.store.sqlite import Sqlite

log = logging.getLogger(__name__)

T = TypeVar("T")

SWEEP_SECONDS = 60
LOCK_POLL_SECONDS = 0.05


class Store:
    def __init__(
        self,
        opener: Callable[[], Database],
        database: Database,
        folder: Path,
        writes: Worker,
        opened: Opened,
    ) -> None:
        root, user_keys, schedule, cursor = opened
        self.name = database.name
        self.folder = folder  # This machine's data folder, whichever the database.
        self.id = secrets.token_hex(8)
        self.secrets = user_keys | database.secrets  # What opens the store, to be masked.
        self.shared = not isinstance(database, Sqlite)
        self.opener = opener  # For a child process that reads. It holds the password.
        self._database = database
        self._writes = writes
        self._reads = Worker(database, "reads")
        self._reports = Worker(database, "reports")
        self._locks = Worker(database, "locks")
        self._listener = Worker(database, "events")
        self._root = root
        self._digest_key = self.key("digest")
        self._cipher = keys.at_rest(root)
        self._sealer = Sealer(root, schedule)
        self.seal, self.unseal = self._sealer.seal, self._sealer.unseal
        self._events = events.Events(self.id, self._cipher, cursor)
        self.subscribe_all = self._events.subscribe
        self._turns: weakref.WeakValueDictionary[int, asyncio.Lock] = weakref.WeakValueDictionary()
        self._tasks = [
            asyncio.create_task(self._events.listen(self._listener)),
            asyncio.create_task(self._keep_sweeping()),
        ]
        self.subscribe(SCHEDULE.kind, self._rotated)

    @classmethod
    async def of(cls, config: Config) -> "Store":
        """Open the store that a config names."""
        template = config.settings.store
        url = template and Expander(str(config.main_file.parent))(template)
        if template and not url and ":-" not in template:  # Do not fall back to SQLite.
            raise ConfigError("store_url_invalid", f"`store` is {template}, which is empty.")
        return await cls.open(data_folder(), url)

    @classmethod
    async def open(cls, folder: Path, url: str | None = None) -> "Store":
        """Open PostgreSQL at `url`, or else SQLite in `folder`."""
        opener = partial(_postgres, url) if url else partial(Sqlite, folder.absolute())
        database = opener()
        # A keyring may wait for a person, so it is asked before the write lock is taken.
        key = keys.from_environment(required=bool(url))
        key = key or await asyncio.to_thread(keys.from_machine, folder)
        writes = Worker(database, "writes")
        try:
            opened = await open_store(database, writes, folder, key)
            return cls(opener, database, folder, writes, opened)
        except BaseException:
            await writes.close()
            raise

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        self._database.wake()
        workers = (self._reads, self._reports, self._locks, self._listener)
        try:
            await asyncio.gather(*(worker.close() for worker in workers))
        finally:
            await self._writes.close()  # SQLite merges its WAL only if one connection is the last.

    async def ping(self) -> None:
        await self._reads.run(events.last_id)

    @property
    def reachable(self) -> bool:
        """Whether the database answered a moment ago."""
        return not self._events.away

    def require_present(self) -> None:
        """Raise if the store has been deleted or replaced, which no wait will fix."""
        if self._database.replaced:
            raise self._database.gone()

    async def check_files(self) -> None:
        await self._reports.run_long(lambda sql: sql.check_files())

    # Records

    async def get(self, table: Table[T], key: str) -> T | None:
        return await self.read(lambda tx: tx.get(table, key))

    async def items(self, table: Table[T], prefix: str = "") -> dict[str, T]:
        return await self.read(lambda tx: tx.items(table, prefix))

    async def put(
        self, table: Table[T], key: str, value: T, *, expires: float | None = None
    ) -> None:
        await self.write(lambda tx: tx.put(table, key, value, expires=expires))

    async def delete(self, table: Table[T], key: str) -> bool:
        return await self.write(lambda tx: tx.delete(table, key))

    async def write(self, work: Callable[[Tx], T]) -> T:
        """Run `work` in one transaction. If it raises, nothing is written."""
        loop = asyncio.get_running_loop()

        def run(sql: Connection) -> T:
            tx, published = Tx(sql, self._cipher), 0
            try:
                with transaction(sql):
                    result = work(tx)
                    if tx.events:
                        published = self._events.write(sql, tx.events)
            except BaseException:
                if self._events.leave_to_listener(published):
                    published = 0
                raise
            finally:
                if published:  # Here, so that it is delivered even if the writer was cancelled.
                    loop.call_soon_threadsafe(self._events.deliver, tx.events)
            return result

        return await self._writes.run(run)

    async def read(self, work: Callable[[Tx], T]) -> T:
        """Run several quick reads in one trip. Each sees what is committed at its own moment."""
        return await self._reads.run(lambda sql: work(Tx(sql, self._cipher)))

    async def report(self, work: Callable[[Tx], T]) -> T:
        """Like `read`, for a query that may be slow and must not delay calls."""
        return await self._reports.run(lambda sql: work(Tx(sql, self._cipher)))

    async def snapshot(self, work: Callable[[Tx], T]) -> T:
        """Like `report`, with every read as of one moment."""

        def run(tx: Tx) -> T:
            with transaction(tx.sql, write=False):
                return work(tx)

        return await self.report(run)

    # Events and locks

    async def publish(self, topic: str, event: Json) -> None:
        await self.write(lambda tx: tx.publish(topic, event))

    def subscribe(self, topic: str, callback: Callable[[Json], None]) -> Callable[[], None]:
        """Receive events until the returned function is called. RESYNC: some may be lost."""
        return self.subscribe_all({topic: callback})

    @contextlib.asynccontextmanager
    async def lock(self, name: str) -> AsyncIterator[None]:
        """Held against every process, until the block ends or the holder dies."""
        number = int.from_bytes(hashlib.sha256(name.encode(errors="surrogatepass")).digest()[:7])
        async with self._turns.setdefault(number, asyncio.Lock()):
            try:
                while not await self._locks.run(lambda sql: sql.try_lock(number)):
                    await asyncio.sleep(LOCK_POLL_SECONDS)
                yield
            finally:
                # Not awaited, so no cancellation can skip it. A closed worker holds no locks.
                with contextlib.suppress(RuntimeError):
                    self._locks.start(lambda sql: sql.unlock(number))

    # Keys

    def digest(self, data: bytes) -> str:
        return hmac.digest(self._digest_key, data, "sha256").hex()

    def key(self, purpose: str) -> bytes:
        """A key that every process shares, and that no rotation changes."""
        return keys.derive(self._root, purpose)

    def _rotated(self, event: Json) -> None:
        schedule = msgspec.convert(event, Schedule, str_keys=True)
        if schedule.generation > self._sealer.schedule.generation:
            self._sealer.schedule = schedule

    # Maintenance

    async def sweep(self) -> None:
        """Delete what has expired, and rotate a sealing key that is due."""
        now = time.time()

        def schedule(tx: Tx) -> Schedule:
            return tx.get(SCHEDULE, "") or Schedule()

        def rotation_due(tx: Tx) -> bool:
            return now - schedule(tx).since > SEALING_KEY_SECONDS

        def due(tx: Tx) -> bool:
            expired = tx.sql.execute("SELECT 1 FROM records WHERE expires <= ? LIMIT 1", now)
            return bool(expired) or events.has_old(tx.sql, now) or rotation_due(tx)

        def work(tx: Tx) -> None:
            tx.sql.execute("DELETE FROM records WHERE expires <= ?", now)
            events.sweep(tx.sql, now)
            if rotation_due(tx):
                rotate(tx)

        if await self.read(due):
            await self.write(work)
        # This catches up with a rotation whose event was missed.
        self._rotated(msgspec.to_builtins(await self.read(schedule), str_keys=True))
        await self.scrub()

    async def scrub(self) -> None:
        """Clear from the database's files what a transaction asked to have cleared."""
        await scrub(self._reports)

    async def _keep_sweeping(self) -> None:
        while True:
            await steady_sleep(SWEEP_SECONDS)
            try:
                await self.sweep()
            except StoreUnavailable:
                pass  # The listener has logged it.
            except LockgateError as error:
                log.error("%s", error)


def _postgres(url: str) -> Database:
    if not url.startswith(("postgresql://", "postgres://")):
        raise ConfigError(
            "store_url_invalid",
            "`store` must start with postgresql://.",
            remedy="Leave it out to use SQLite.",
        )
    try:
        from lockgate.store.postgres import Postgres
    except ImportError:
        raise ConfigError(
            "store_driver_missing",
            "The PostgreSQL driver is not installed.",
            remedy="Install Lockgate with its `postgres` extra.",
        ) from None
    return Postgres(url)
