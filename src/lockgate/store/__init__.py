"""What Lockgate records: typed records, events and locks, on SQLite or PostgreSQL."""

from lockgate.store.events import RESYNC
from lockgate.store.records import SECRETS, Table, Tx
from lockgate.store.store import Store

__all__ = ["RESYNC", "SECRETS", "Store", "Table", "Tx"]
