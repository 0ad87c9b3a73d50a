"""One way to run a statement, on PostgreSQL or SQLite.

- The database decides what a role may do, so a mistake in a query cannot widen it.
- Values travel only as parameters, written %s.
"""

import logging
import sqlite3
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, Literal

import anyio
from mcp.server.mcpserver.exceptions import ToolError

Row = dict[str, Any]
Query = Callable[[str, Sequence[Any]], Awaitable[list[Row]]]
Role = Literal["reader", "canceller"]

POOL_SIZE = 4
STATEMENT_SECONDS = 5  # SQLite's. PostgreSQL's is set on the role, in roles.sql.
VIEWS = ("support_orders", "support_items")

log = logging.getLogger(__name__)


def connect(database: str, role: Role) -> AbstractAsyncContextManager[Query]:
    """`database` is a PostgreSQL URL that signs in as the role, or a SQLite file."""
    return _postgres(database) if "://" in database else _sqlite(Path(database), role)


def _unavailable(error: Exception) -> ToolError:
    log.warning("The database did not answer: %s", error)
    return ToolError("The database did not answer in time. Narrow the request or try again later.")


@asynccontextmanager
async def _postgres(url: str) -> AsyncIterator[Query]:
    from psycopg import OperationalError
    from psycopg.rows import dict_row
    from psycopg_pool import AsyncConnectionPool

    pool: AsyncConnectionPool[Any] = AsyncConnectionPool(
        url,
        min_size=1,
        max_size=POOL_SIZE,
        timeout=10,
        check=AsyncConnectionPool.check_connection,
        kwargs={"autocommit": True, "row_factory": dict_row},
        open=False,
    )

    async def query(sql: str, parameters: Sequence[Any]) -> list[Row]:
        try:
            async with pool.connection() as connection:
                return list(await (await connection.execute(sql, parameters)).fetchall())
        except OperationalError as error:
            raise _unavailable(error) from None

    async with pool:
        yield query


@asynccontextmanager
async def _sqlite(path: Path, role: Role) -> AsyncIterator[Query]:
    uri = f"{path.resolve().as_uri()}?mode={'ro' if role == 'reader' else 'rw'}"
    grants = _reader_grants(uri) if role == "reader" else _CANCELLER_GRANTS
    pool = anyio.CapacityLimiter(POOL_SIZE)

    def authorize(action: int, table: Any, column: Any, _: Any, view: Any) -> int:
        granted = action == sqlite3.SQLITE_SELECT or (action, table, column, view) in grants
        return sqlite3.SQLITE_OK if granted else sqlite3.SQLITE_DENY

    def run(sql: str, parameters: Sequence[Any]) -> list[Row]:
        deadline = time.monotonic() + STATEMENT_SECONDS
        values = [timestamp(v) if isinstance(v, datetime) else v for v in parameters]
        with closing(sqlite3.connect(uri, uri=True, isolation_level=None)) as connection:
            connection.row_factory = sqlite3.Row
            connection.set_authorizer(authorize)
            connection.set_progress_handler(lambda: time.monotonic() > deadline, 1000)
            return [dict(row) for row in connection.execute(sql.replace("%s", "?"), values)]

    async def query(sql: str, parameters: Sequence[Any]) -> list[Row]:
        try:
            return await anyio.to_thread.run_sync(partial(run, sql, parameters), limiter=pool)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode in (sqlite3.SQLITE_INTERRUPT, sqlite3.SQLITE_BUSY):
                raise _unavailable(error) from None
            raise

    yield query


def timestamp(moment: datetime) -> str:
    """A UTC time as SQLite holds it: of one width, so that text order is time order."""
    return moment.isoformat(timespec="microseconds")


# What roles.sql grants, as SQLite's authorizer sees it: (action, table, column, by which view).
_Grants = set[tuple[int, str | None, str | None, str | None]]
_CANCELLER_GRANTS: _Grants = {
    *((sqlite3.SQLITE_READ, "orders", column, None) for column in ("number", "status")),
    *(
        (sqlite3.SQLITE_UPDATE, "orders", column, None)
        for column in ("status", "cancel_reason", "cancelled_by")
    ),
}


def _reader_grants(uri: str) -> _Grants:
    """Exactly the reads that the views make. A view's name is not enough: WITH can borrow it."""
    grants: _Grants = set()

    def note(action: int, table: Any, column: Any, _: Any, view: Any) -> int:
        grants.add((action, table, column, view))
        return sqlite3.SQLITE_OK

    with closing(sqlite3.connect(uri, uri=True)) as connection:
        connection.set_authorizer(note)
        for name in VIEWS:
            connection.execute(f"SELECT * FROM {name} LIMIT 0")
    return grants
