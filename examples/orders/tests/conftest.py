import contextlib
import sqlite3
from dataclasses import dataclass
from urllib.parse import urlsplit

import psycopg
import pytest
from orders import sample

from tests.support import postgres


@dataclass
class Database:
    """One database, as each of three roles reaches it."""

    owner: str
    reader: str
    canceller: str

    def run(self, sql, *values):
        """A statement as the owner."""
        if "://" in self.owner:
            connection = psycopg.connect(self.owner)
        else:
            connection, sql = sqlite3.connect(self.owner), sql.replace("%s", "?")
        with contextlib.closing(connection), connection:
            cursor = connection.execute(sql, values)
            return cursor.fetchall() if cursor.description else None


@pytest.fixture(scope="session")
def on_postgres():
    with postgres.Cluster() as cluster:
        owner = cluster.database()
        sample.create_postgres(owner)
        parts = urlsplit(owner)
        address = parts.netloc.rpartition("@")[2]
        roles = ("orders_reader", "orders_canceller")
        yield Database(owner, *(parts._replace(netloc=f"{r}@{address}").geturl() for r in roles))


@pytest.fixture
def on_sqlite(tmp_path):
    sample.create_sqlite(path := tmp_path / "orders #1?.db")
    return Database(str(path), str(path), str(path))


@pytest.fixture(params=["on_sqlite", "on_postgres"])
def database(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def order(database):
    """A paid order that this test may change."""
    database.run(
        "INSERT INTO orders (number, customer_id, status, placed_at, total_cents, currency)"
        " VALUES ('SO-999999', 0, 'paid', '2020-01-01T00:00:00.000000+00:00', 100, 'EUR')"
    )
    yield "SO-999999"
    database.run("DELETE FROM orders WHERE number = 'SO-999999'")
