"""What makes a change to the log evident, to anyone who holds the key.

1. Each writer has a chain: a record's MAC covers its id, its body and the writer's previous MAC.
2. Ids run through all chains without a gap, between two bounds that are stored encrypted. So not
   even a whole chain can be removed.
3. Retention removes only the oldest records, and only up to one that is genuine and due.

A store put back whole to an earlier state shows only against heads that were kept elsewhere.
"""

import hashlib
from collections.abc import Iterable

from msgspec import Struct

from lockgate.audit import rows
from lockgate.audit.queries import newest_id
from lockgate.audit.rows import HOUR, Columns
from lockgate.protocol.errors import LockgateError
from lockgate.store import Table, Tx
from lockgate.store.database import Row

STEP = 2000  # Records to a transaction, when the whole log is walked.
MAX_FAULTS = 100


class Bounds(Struct):
    pruned: int = 0  # The last id that retention removed.
    last: int = 0
    lost: bool = False  # The bounds were once missing from a log that had records.


BOUNDS = Table("audit", Bounds, secret=True)


class Head(Struct, frozen=True):
    writer: str
    id: int
    mac: str


class Fault(Struct, frozen=True):
    id: int  # 0 for the bounds.
    problem: str


class Verdict(Struct):
    records: int
    heads: list[Head]
    faults: list[Fault]  # The first MAX_FAULTS.


class Signer:
    def __init__(self, key: bytes) -> None:
        self._keyed = hashlib.blake2b(key=key, digest_size=20)

    def mac(self, previous: bytes, writer: bytes, number: int, body: bytes) -> bytes:
        state = self._keyed.copy()
        state.update(b"%d %b %d:%b" % (number, writer, len(previous), previous))
        state.update(body)
        return state.digest()


def read_bounds(tx: Tx) -> Bounds:
    try:
        bounds = tx.get(BOUNDS, "")
        lost = False
    except LockgateError:
        bounds, lost = None, True
    newest = newest_id(tx.sql)
    if bounds is None:
        return Bounds(0, newest, lost or newest > 0)
    return Bounds(bounds.pruned, max(bounds.last, newest), bounds.lost)


class Walk:
    """Follows every chain from the oldest record on."""

    def __init__(self, tx: Tx, signer: Signer) -> None:
        self.bounds = read_bounds(tx)
        self.position = self.bounds.pruned
        self.macs: dict[str, bytes] = dict(
            tx.sql.execute("SELECT writer, anchor FROM audit_chains")
        )
        self._signer = signer

    def fetch(self, tx: Tx) -> list[Row]:
        return tx.sql.execute(
            f"SELECT id, writer, mac, body, shown, {rows.DERIVED} FROM audit"
            " WHERE id > ? AND id <= ? ORDER BY id LIMIT ?",
            *(self.position, self.bounds.last, STEP),
        )

    def advance(self, row: Row) -> bool:
        """Move to a row, and say whether it is genuine."""
        self.position, writer, mac, body = row[:4]
        previous, self.macs[writer] = self.macs.get(writer, b""), mac
        # SQLite lets an edit change a column's type.
        if (type(writer), type(previous), type(body)) != (str, bytes, str):
            return False
        return bool(mac == self._signer.mac(previous, writer.encode(), row[0], body.encode()))


class Verification:
    def __init__(self, tx: Tx, signer: Signer, columns: Columns, kept: Iterable[Head]) -> None:
        self._walk = Walk(tx, signer)
        self._columns = columns
        self._kept = {head.id: head for head in kept if head.id > self._walk.position}
        self._heads: dict[str, Head] = {}
        self._hidden: dict[tuple[str, str], int] = {}  # Intents whose outcome is yet to be seen.
        self._hours: dict[int, list[int]] = {}  # The first and last id in each.
        self._records = 0
        self._faults: list[Fault] = []
        if self._walk.bounds.lost:
            self._fault(0, "was removed or edited")
        for (number,) in tx.sql.execute(
            "SELECT id FROM audit WHERE id <= ? ORDER BY id LIMIT ?",
            self._walk.position,
            MAX_FAULTS,
        ):
            self._fault(number, "was added")

    def step(self, tx: Tx) -> bool:
        """Check some more records, and say whether there were any."""
        batch = self._walk.fetch(tx)
        for row in batch:
            self._check(row)
        return bool(batch)

    def overtaken(self, tx: Tx) -> bool:
        """Whether retention has run meanwhile, and so could explain a fault."""
        return bool(self._faults) and read_bounds(tx).pruned != self._walk.bounds.pruned

    def finish(self, tx: Tx) -> Verdict:
        self._gap(self._walk.bounds.last + 1)
        # An intent is also hidden by an outcome that was written since the walk began.
        if read_bounds(tx).last > self._walk.bounds.last:
            for writer, body in tx.sql.execute(
                "SELECT writer, body FROM audit WHERE id > ?", self._walk.bounds.last
            ):
                self._hidden.pop((writer, rows.decode(body).call), None)
        for number in self._hidden.values():
            self._fault(number, "was hidden from searches")
        self._check_hours(tx)
        for head in self._kept.values():
            self._fault(head.id, "was a head, and is no longer in the log")
        return Verdict(self._records, list(self._heads.values()), self._faults)

    def _check(self, row: Row) -> None:
        number, writer, mac, body, shown = row[:5]
        self._records += 1
        self._gap(number)
        if not self._walk.advance(row):
            self._fault(number, "was edited, or does not follow its writer's previous record")
            return
        head = self._heads[writer] = Head(writer, number, mac.hex())
        if self._kept.get(number) == head:
            del self._kept[number]
        record = rows.decode(body)
        if row[5:] != self._columns.of(record):
            self._fault(number, "had its search columns edited")
        self._hours.setdefault(int(record.time // HOUR) * HOUR, [number, number])[1] = number
        if record.outcome != rows.INTENT:
            self._hidden.pop((writer, record.call), None)
        if shown != 1:
            self._hidden[writer, record.call if record.outcome == rows.INTENT else f"#{number}"] = (
                number
            )

    def _check_hours(self, tx: Tx) -> None:
        """A search by time looks only between the ids that the hourly totals name."""
        for start, ends in self._hours.items():
            [covered] = tx.sql.execute(
                "SELECT MIN(first_id) <= ?, MAX(last_id) >= ? FROM audit_totals"
                " WHERE span = ? AND start = ?",
                *(*ends, HOUR, start),
            )
            if not all(covered):
                self._fault(ends[1] if covered[0] else ends[0], "was hidden from searches by time")

    def _gap(self, number: int) -> None:
        first, missing = self._walk.position + 1, number - self._walk.position - 1
        if missing:
            others = f", with the {missing - 1} after it" if missing > 1 else ""
            self._fault(first, f"was removed{others}")

    def _fault(self, number: int, problem: str) -> None:
        if len(self._faults) < MAX_FAULTS:
            self._faults.append(Fault(number, problem))


def prune(tx: Tx, signer: Signer, before: float) -> int:
    """Remove some of the records from before a time, and say how many."""
    walk = Walk(tx, signer)
    bounds = walk.bounds
    start = bounds.pruned
    anchors: dict[str, bytes] = {}
    passed: dict[str, bytes] = {}  # Damaged records go only with a genuine one after them.
    for row in walk.fetch(tx):
        passed[row[1]] = row[2]
        if walk.advance(row):
            if rows.decode(row[3]).time >= before:
                break
            bounds.pruned = row[0]
            anchors |= passed
            passed = {}
    if bounds.pruned == start:
        return 0
    for writer, mac in anchors.items():
        tx.sql.execute("UPDATE audit_chains SET anchor = ? WHERE writer = ?", mac, writer)
    tx.sql.execute("DELETE FROM audit WHERE id <= ?", bounds.pruned)
    for table in ("audit_chains", "audit_totals", "audit_runs"):
        tx.sql.execute(f"DELETE FROM {table} WHERE last_id <= ?", bounds.pruned)
    tx.put(BOUNDS, "", bounds)
    return bounds.pruned - start
