"""SQLite in WAL mode, for any number of processes on one machine."""

import contextlib
import os
import sqlite3
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lockgate.protocol.errors import ConfigError, StoreUnavailable
from lockgate.store import sqlite_holder
from lockgate.store.database import LOCK_SECONDS, Database, Row, values
from lockgate.store.sqlite_watch import Watch, wake_listeners

FILE_NAME = "lockgate.db"
RETRY_SECONDS = 0.05
PATIENT_SECONDS = 1  # A wait for the write lock, after which its holder is looked up.
ROWS_PER_STATEMENT = 128
ALONE_SECONDS = 3  # How long an upgrade waits for an older process to end.
UPGRADE_LOCK = 0
# What a scrub has left to do. It is kept in the file's `user_version`, so a kill cannot skip it.
SCRUBBED, CHECKPOINT, VACUUM = range(3)
PRAGMAS = (
    "synchronous = FULL",
    "fullfsync = ON",
    "secure_delete = FAST",
    "journal_size_limit = 16777216",
    "temp_store = MEMORY",  # Or each large batch copies pages to a file in the temporary folder.
)


class Sqlite(Database):
    # SQLite's own words for these are "unable to open database file" and "disk I/O error".
    remedy = "Check that its folder can be written to and that its disk has room."
    error: type[Exception] = sqlite3.Error

    def __init__(self, folder: Path) -> None:
        self.path = folder.absolute() / FILE_NAME
        self.name = str(self.path)

    def connect(self) -> "SqliteConnection":
        # Never open the file but through SQLite: closing it would drop this process's locks on it.
        had_wal = Path(f"{self.path}-wal").exists()
        if self.replaced or (self.is_same and not self.path.exists()):
            self.replaced = True
            raise self.gone()
        if not self.path.exists():
            if had_wal:  # SQLite would apply it to the new file.
                raise self.damaged("its file is missing, and its -wal file is still there")
            self._create()
        if self.path.stat().st_size == 0:
            raise self.damaged("its file is empty")
        connection = SqliteConnection(self)
        if self.is_same is None:
            try:
                connection.exclude_older_processes()
            except BaseException:
                connection.close()
                raise
        return connection

    def _create(self) -> None:
        """The file appears with its header in it, so an empty one is always a damaged one."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(".new", FILE_NAME, self.path.parent)
        os.close(descriptor)
        try:
            with contextlib.closing(sqlite3.connect(draft)) as db:
                db.execute("PRAGMA journal_mode = WAL")
            with contextlib.suppress(FileExistsError):
                os.link(draft, self.path)
        finally:
            Path(draft).unlink()

    def is_damage(self, error: Exception) -> bool:
        return _code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)

    def damaged(self, reason: str) -> StoreUnavailable:
        error = super().damaged(reason)
        error.remedy += f" To start with an empty one, move {FILE_NAME}* out of its folder."
        return error

    def wake(self) -> None:
        wake_listeners(self.path.parent)


class SqliteConnection:
    dialect = "sqlite"

    def __init__(self, database: Sqlite) -> None:
        self._database = database
        self._folder = database.path.parent
        self._locks: dict[int, sqlite3.Connection] = {}
        self._watch = Watch(self._folder)
        self._notifying = False
        self._db = sqlite3.connect(database.path, timeout=LOCK_SECONDS, isolation_level=None)
        # By default, one damaged value would fail every query that reads it.
        self._db.text_factory = lambda data: data.decode(errors="replace")
        try:
            self._enter_wal_mode()
            for pragma in PRAGMAS:
                self._db.execute(f"PRAGMA {pragma}")
            self.execute("PRAGMA user_version")  # The first read opens the WAL.
        except sqlite3.Error:
            self._db.close()
            raise
        self._files = self._identify_files()

    def _identify_files(self) -> list[int]:
        try:
            return [Path(self._database.name + end).stat().st_ino for end in ("", "-wal")]
        except FileNotFoundError:
            return []

    def _enter_wal_mode(self) -> None:
        # When two processes switch a restored file at once, SQLite fails one instead of waiting.
        deadline = time.monotonic() + LOCK_SECONDS
        while busy := _if_busy(self._db, "PRAGMA journal_mode = WAL"):
            if time.monotonic() > deadline:
                raise busy
            time.sleep(RETRY_SECONDS)

    def exclude_older_processes(self) -> None:
        """Raise if another process has a store of version 1 open: after the upgrade, it would go
        on serving reads that it can no longer record.

        Of today's processes, only the one with the upgrade lock keeps such a store open. So any
        other connection that stays is an older Lockgate's.
        """
        if not self._is_version_1():
            return
        database = self._database
        if not self.try_lock(UPGRADE_LOCK):
            raise database.locked("the process that upgrades it")
        if not self._is_version_1():  # That process has finished and ended meanwhile.
            return
        self._db.execute(f"PRAGMA busy_timeout = {ALONE_SECONDS * 1000}")
        self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
        if _if_busy(self._db, "BEGIN IMMEDIATE"):
            holder = sqlite_holder.find(database.path, sqlite_holder.CONNECTION)
            raise ConfigError(
                "store_in_use",
                f"The store must be upgraded, and is still open in {holder or 'another process'}.",
                endpoint=database.name,
                remedy="Close the editors and stop the gateways that run an older Lockgate.",
            )
        self._db.execute("PRAGMA locking_mode = NORMAL")
        self._db.execute("COMMIT")
        self._db.execute(f"PRAGMA busy_timeout = {LOCK_SECONDS * 1000}")

    def _is_version_1(self) -> bool:
        latest = "SELECT MAX(version) FROM lockgate_versions"
        return self.has_table("lockgate_versions") and self.execute(latest) == [(1,)]

    def execute(self, sql: str, *params: Any) -> list[Row]:
        rows = self._db.execute(sql, params).fetchall()
        if self._notifying and not self._db.in_transaction:
            self._notifying = False
            wake_listeners(self._folder)
        return rows

    def insert(self, into: str, rows: Sequence[Row], on_conflict: str = "") -> None:
        # executemany would hand the GIL back and forth for each row. Sizes are powers of two so
        # that the statements stay in the cache.
        start = 0
        while left := len(rows) - start:
            size = min(1 << (left.bit_length() - 1), ROWS_PER_STATEMENT)
            params: list[Any] = []
            for row in rows[start : start + size]:
                params += row
            self._db.execute(
                f"INSERT INTO {into} VALUES {values(size, len(rows[0]))} {on_conflict}", params
            )
            start += size

    def begin(self) -> None:
        deadline = time.monotonic() + LOCK_SECONDS
        with self._short_timeout():
            while _if_busy(self._db, "BEGIN IMMEDIATE"):
                holder = sqlite_holder.find(self._database.path)
                # One that is suspended is not worth waiting for.
                if (holder and holder.suspended) or time.monotonic() > deadline:
                    raise self._database.locked(str(holder or "another process"))

    @contextlib.contextmanager
    def _short_timeout(self) -> Iterator[None]:
        self._db.execute(f"PRAGMA busy_timeout = {PATIENT_SECONDS * 1000}")
        try:
            yield
        finally:
            self._db.execute(f"PRAGMA busy_timeout = {LOCK_SECONDS * 1000}")

    def begin_reading(self) -> None:
        self._db.execute("BEGIN")

    def has_table(self, name: str) -> bool:
        return bool(self.execute("SELECT 1 FROM sqlite_master WHERE name = ?", name))

    def check_files(self) -> None:
        [(finding,)] = self.execute("PRAGMA quick_check(1)")
        if finding != "ok":
            raise self._database.damaged(finding.splitlines()[-1])

    def request_scrub(self, *, free_pages: bool = False) -> None:
        [(left,)] = self.execute("PRAGMA user_version")
        self._db.execute(f"PRAGMA user_version = {max(left, VACUUM if free_pages else CHECKPOINT)}")

    def scrub(self) -> None:
        [(left,)] = self.execute("PRAGMA user_version")
        if left == SCRUBBED:
            return
        with self._short_timeout():
            if left == VACUUM:
                self._db.execute("PRAGMA temp_store = FILE")  # Its copy is as large as the store.
                self._db.execute("VACUUM")
                self._db.execute("PRAGMA temp_store = MEMORY")
                self._db.execute(f"PRAGMA user_version = {CHECKPOINT}")
            [(blocked, _, _)] = self.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            if not blocked:
                self._db.execute(f"PRAGMA user_version = {SCRUBBED}")

    def dropped(self) -> bool:
        # SQLite would go on writing to a file that has been deleted.
        if self._identify_files() != self._files:
            self._database.replaced = True
        return self._database.replaced

    def notify(self) -> None:
        self._notifying = True

    def wait(self) -> None:
        self._watch.wait()
        if self.dropped():
            raise self._database.gone()

    def try_lock(self, number: int) -> bool:
        # An empty database is a file lock that works alike on every system.
        folder = self._folder / "locks"
        with contextlib.suppress(OSError):  # The next line fails too, as the database's error.
            folder.mkdir(mode=0o700)
        with contextlib.ExitStack() as stack:
            holder = sqlite3.connect(folder / f"{number:x}", timeout=0, isolation_level=None)
            stack.callback(holder.close)
            if _if_busy(holder, "BEGIN IMMEDIATE"):
                return False
            stack.pop_all()
        self._locks[number] = holder
        return True

    def unlock(self, number: int) -> None:
        if holder := self._locks.pop(number, None):
            holder.close()

    def close(self) -> None:
        for number in list(self._locks):
            self.unlock(number)
        self._watch.close()
        self._db.close()


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _if_busy(db: sqlite3.Connection, statement: str) -> sqlite3.Error | None:
    """Run a statement. Gives the error if another connection's lock stops it."""
    try:
        db.execute(statement)
    except sqlite3.Error as error:
        if _code(error) != sqlite3.SQLITE_BUSY:
            raise
        return error
    return None
