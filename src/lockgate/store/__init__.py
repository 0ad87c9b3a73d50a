"""What Lockgate records: typed records, events and locks, on SQLite or PostgreSQL."""

from lockgate.store.records import SECRETS, Table, Tx
from lockgate.store.store import Store

__all__ = ["SECRETS", "Store", "Table", "Tx"]
