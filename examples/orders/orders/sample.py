"""Made-up orders, the same on every machine. `python -m orders.sample URL` fills PostgreSQL."""

import os
import sqlite3
import sys
import tempfile
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from orders.database import timestamp

HERE = Path(__file__).parent
ORDERS = 200
_NAMES = ("An", "Bea", "Chidi", "Dana", "Emre", "Fatima", "Goran")
_STATUSES = ("delivered", "paid", "shipped", "pending", "cancelled")
_PRODUCTS = (("Desk lamp", 3900), ("Notebook", 650), ("Kettle", 4500), ("Wool socks", 1200))
_NOTES = {1: "Please leave it with the neighbour.", 3: "A gift: no invoice in the box, please."}


def default_database() -> str:
    """The sample file beside this package, made on first use."""
    if not (path := HERE.parent / "orders.db").exists():
        create_sqlite(path)
    return str(path)


def create_sqlite(path: Path) -> None:
    # Both servers may start at once: neither must see half a file, or replace the other's.
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=path.name) as folder:
        with closing(sqlite3.connect(draft := Path(folder, "draft"))) as connection, connection:
            connection.executescript((HERE / "schema.sql").read_text())
            _insert(connection.cursor(), "?")
        with suppress(FileExistsError):
            os.link(draft, path)


def create_postgres(url: str) -> None:
    import psycopg

    with psycopg.connect(url) as connection:
        for script in ("schema.sql", "roles.sql"):
            connection.execute((HERE / script).read_bytes())
        _insert(connection.cursor(), "%s")


def _insert(cursor: Any, mark: str) -> None:
    for table, rows in _rows().items():
        marks = ", ".join([mark] * len(rows[0]))
        cursor.executemany(f"INSERT INTO {table} VALUES ({marks})", rows)


def _rows() -> dict[str, list[tuple[Any, ...]]]:
    customers = [
        (id, f"{name.lower()}@example.com", name, f"555-01{id:02}", f"{id + 1} Sample Street")
        for id, name in enumerate(_NAMES)
    ]
    orders, items = [], []
    for n in range(1, ORDERS + 1):
        number, total = f"SO-{n:06}", 0
        for line in range(1, 1 + (60 if n == ORDERS else 1 + n % 3)):
            (product, price), quantity = _PRODUCTS[(n + line) % len(_PRODUCTS)], 1 + line % 2
            items.append((number, line, product, quantity, price))
            total += quantity * price
        placed = timestamp(datetime(2026, 1, 1, tzinfo=UTC) + timedelta(hours=12 * n))
        order = (number, (n - 1) % len(_NAMES), _STATUSES[n % len(_STATUSES)], placed, total)
        orders.append((*order, "EUR", _NOTES.get(n), f"sample-payment-{n}", None, None))
    return {"customers": customers, "orders": orders, "items": items}


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: python -m orders.sample postgresql://OWNER@HOST/DATABASE")
    create_postgres(sys.argv[1])
