"""Typed records by string key, and the transaction that reads and writes them.

Every value is encrypted. A key is not, so it must hold no secret.
"""

import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct

from lockgate.protocol import wire
from lockgate.protocol.errors import LockgateError
from lockgate.protocol.wire import Json
from lockgate.store.database import RESTORE, Connection, Row
from lockgate.store.keys import Cipher

T = TypeVar("T")

_LIVE = "(expires IS NULL OR expires > ?)"


class Table(Struct, Generic[T], frozen=True):
    """One kind of record. A change to `type` must still read what earlier versions wrote."""

    kind: str
    type: type[T]
    announce: bool = False  # Each change publishes {"key": key} on the topic `kind`.


SECRETS = Table("secret", str, announce=True)


def encode(value: Any) -> bytes:
    # msgspec's own JSON refuses lone surrogates, which servers do send.
    return wire.dumps(wire.builtins(value))


def decode(data: bytes | str, kind: type[T]) -> T:
    return msgspec.convert(wire.restore(data), kind, str_keys=True)


class Tx:
    """A transaction. It lives on the store's thread, for the length of one function."""

    def __init__(self, sql: Connection, cipher: Cipher) -> None:
        self.sql = sql
        self.events: list[tuple[str, Json]] = []
        self._cipher = cipher

    def get(self, table: Table[T], key: str) -> T | None:
        rows = self._at(table, key, "encrypted")
        return self._open(table, _bytes(key), rows[0][0]) if rows else None

    def items(self, table: Table[T], prefix: str = "") -> dict[str, T]:
        rows = self._under(table, prefix, "key, encrypted", "ORDER BY key")
        return {
            key.decode(errors="surrogatepass"): self._open(table, key, value) for key, value in rows
        }

    def count(self, table: Table[T], prefix: str = "") -> int:
        return int(self._under(table, prefix, "COUNT(*)")[0][0])

    def put(self, table: Table[T], key: str, value: T, *, expires: float | None = None) -> None:
        data = self._cipher.encrypt(encode(value), place(table.kind, _bytes(key)))
        self.sql.insert(
            "records (kind, key, encrypted, expires)",
            [(table.kind, _bytes(key), data, expires)],
            "ON CONFLICT (kind, key) DO UPDATE SET encrypted = excluded.encrypted,"
            " expires = excluded.expires",
        )
        self._changed(table, key)

    def add(self, table: Table[T], key: str, value: T, *, expires: float | None = None) -> bool:
        """Put a record, unless there is one."""
        if self._at(table, key):
            return False
        self.put(table, key, value, expires=expires)
        return True

    def delete(self, table: Table[T], key: str) -> bool:
        if not self._at(table, key):
            return False
        self.sql.execute("DELETE FROM records WHERE kind = ? AND key = ?", table.kind, _bytes(key))
        self._changed(table, key)
        return True

    def clear(self, table: Table[T], prefix: str) -> None:
        for key in self.items(table, prefix):
            self.delete(table, key)

    def publish(self, topic: str, event: Json) -> None:
        self.events.append((topic, event))

    def attempt(self, work: Callable[["Tx"], object]) -> Exception | None:
        """Run `work`. If it raises, undo only what it did and return the exception."""
        published = len(self.events)
        self.sql.execute("SAVEPOINT attempt")
        try:
            work(self)
        except Exception as error:
            self.sql.execute("ROLLBACK TO attempt")
            del self.events[published:]
            return error
        self.sql.execute("RELEASE attempt")
        return None

    def _at(self, table: Table[T], key: str, columns: str = "1") -> list[Row]:
        return self.sql.execute(
            f"SELECT {columns} FROM records WHERE kind = ? AND key = ? AND {_LIVE}",
            *(table.kind, _bytes(key), time.time()),
        )

    def _under(self, table: Table[T], prefix: str, columns: str, order: str = "") -> list[Row]:
        start = _bytes(prefix)
        return self.sql.execute(
            f"SELECT {columns} FROM records"
            f" WHERE kind = ? AND key >= ? AND key < ? AND {_LIVE} {order}",
            *(table.kind, start, start + b"\xff", time.time()),  # UTF-8 has no such byte.
        )

    def _changed(self, table: Table[T], key: str) -> None:
        if table.announce:
            self.publish(table.kind, {"key": key})

    def _open(self, table: Table[T], key: bytes, value: bytes) -> T:
        try:
            data = self._cipher.decrypt(value, place(table.kind, key))
            if data is None:
                raise ValueError("it does not decrypt")
            return decode(data, table.type)
        except (ValueError, TypeError) as error:
            raise LockgateError(
                "store_damaged",
                f"A stored {table.kind} record cannot be read: {error}.",
                remedy=RESTORE,
            ) from None


def _bytes(key: str) -> bytes:
    return key.encode(errors="surrogatepass")  # As text, PostgreSQL would refuse NUL too.


def place(kind: str, key: bytes) -> bytes:
    """Ties a ciphertext to its row, so that one user's token cannot be copied to another's."""
    return kind.encode() + b"\0" + key
