"""Writing a batch: its rows, and the totals that keep charts and the list of runs quick."""

from collections.abc import Sequence
from typing import Any

from lockgate.audit import rows
from lockgate.audit.bodies import RUNS, Bodies, Body
from lockgate.audit.chain import BOUNDS, Signer, read_bounds
from lockgate.audit.rows import HOUR, MINUTE, Columns
from lockgate.model.record import Record
from lockgate.protocol import wire
from lockgate.store import Tx
from lockgate.store.database import Connection, Row

# With its body, its derived columns and its size. They are made when it is handed in, so that a
# malformed record fails its own caller and not a whole batch.
Entry = tuple[Record, Body, Row, int]


def _summing(table: str) -> str:
    counts = ("calls", "errors", "refused")
    sums = ", ".join(f"{count} = {table}.{count} + excluded.{count}" for count in counts)
    return f"DO UPDATE SET last_id = excluded.last_id, {sums}"


_RECORDS = f"audit (id, writer, shown, {rows.DERIVED}, mac, body)"
_CHAINS = "audit_chains (writer, anchor, head, last_id, batched)"
_TOTALS = "audit_totals (span, start, speed, first_id, last_id, calls, errors, refused)"
_RUNS = "audit_runs (run, caller, agent, names, started, ended, last_id, calls, errors, refused)"

_ADD_TOTALS = f"ON CONFLICT (span, start, speed) {_summing('audit_totals')}"
_ADD_RUNS = (
    f"ON CONFLICT (run, caller, agent) {_summing('audit_runs')},"
    " started = CASE WHEN excluded.started < audit_runs.started"
    " THEN excluded.started ELSE audit_runs.started END,"
    " ended = CASE WHEN excluded.ended > audit_runs.ended"
    " THEN excluded.ended ELSE audit_runs.ended END"
)
_MOVE_HEAD = (
    "ON CONFLICT (writer) DO UPDATE SET"
    " head = excluded.head, last_id = excluded.last_id, batched = excluded.batched"
)


class Appender:
    def __init__(self, writer: str, signer: Signer, columns: Columns, bodies: Bodies) -> None:
        self._writer = writer
        self._bodies = bodies
        self._signer = signer
        self._columns = columns

    def append(
        self, tx: Tx, backlog: Sequence[Entry], offset: int, urgent: Sequence[Entry]
    ) -> None:
        """Write records. `offset` counts those that went before `backlog`.

        The chain counts them too, so a backlog that is sent again, because the answer to its
        commit was lost, is written once.
        """
        sql, writer = tx.sql, self._writer
        found = sql.execute("SELECT head, batched FROM audit_chains WHERE writer = ?", writer)
        mac, batched = found[0] if found else (b"", 0)
        entries = [*backlog[max(batched - offset, 0) :], *urgent]
        if not entries:
            return
        bounds = read_bounds(tx)
        name, sign, seal = writer.encode(), self._signer.mac, self._bodies.seal
        table, tally = [], _Tally()
        for number, (record, body, derived, _) in enumerate(entries, bounds.last + 1):
            mac = sign(mac, name, number, body.signed)
            # sqlite3 binds a bytearray at once, but looks for an adapter for bytes.
            sealed = bytearray(seal(writer, body))
            table.append((number, writer, 1, *derived, bytearray(mac), sealed))
            tally.count(number, record, derived[1])
        bounds.last += len(entries)

        sql.insert(_RECORDS, table)
        self._hide_finished_intents(sql, entries)
        tally.write(sql, self._columns, self._bodies)
        head = (writer, b"", mac, bounds.last, max(batched, offset + len(backlog)))
        sql.insert(_CHAINS, [head], _MOVE_HEAD)
        tx.put(BOUNDS, "", bounds)

    def _hide_finished_intents(self, sql: Connection, entries: Sequence[Entry]) -> None:
        """A write is shown as its intent only until its outcome is known."""
        waiting = sql.execute(
            "SELECT intent, id FROM audit WHERE writer = ? AND shown = 1 AND intent IS NOT NULL",
            self._writer,
        )
        if not waiting:
            return
        calls = {record.call for record, *_ in entries if record.outcome != rows.INTENT}
        codes = {self._columns.hash(call) for call in calls if call}
        if settled := [str(number) for intent, number in waiting if intent in codes]:
            sql.execute(f"UPDATE audit SET shown = 0 WHERE id IN ({','.join(settled)})")


class _Tally:
    def __init__(self) -> None:
        # The first and last id, or the start, end and last id; then calls, errors and refusals.
        self._minutes: dict[tuple[int, int], list[int]] = {}
        self._runs: dict[tuple[str, str, str | None], list[Any]] = {}

    def count(self, number: int, record: Record, speed: int) -> None:
        time, outcome = record.time, record.outcome
        minute = self._minutes.setdefault((int(time // MINUTE), speed), [number, 0, 0, 0, 0])
        minute[1] = number
        run: list[Any] = [time, time, 0, 0, 0, 0]
        if record.run and record.kind != "consent":  # Whoever answers has no run of that name.
            run = self._runs.setdefault((record.run, record.caller, record.agent or None), run)
            end = time + (record.ms or 0) / 1000
            if time < run[0]:
                run[0] = time
            if end > run[1]:
                run[1] = end
            run[2] = number
        if record.kind == "call" and outcome != rows.INTENT:
            minute[2] += 1
            run[3] += 1
            if outcome in rows.ERRORS:
                minute[3] += 1
                run[4] += 1
            elif outcome == rows.REFUSED:
                minute[4] += 1
                run[5] += 1

    def write(self, sql: Connection, columns: Columns, bodies: Bodies) -> None:
        totals: dict[tuple[int, int, int], list[int]] = {}
        for (minute, speed), (first, last, *counts) in self._minutes.items():
            totals[MINUTE, minute * MINUTE, speed] = [first, last, *counts]
            # Minutes come in the order of their first ids, so the hour's first id is right.
            hour = totals.setdefault((HOUR, minute // 60 * HOUR, speed), [first, 0, 0, 0, 0])
            hour[1] = max(hour[1], last)
            for index, count in enumerate(counts, 2):
                hour[index] += count
        sql.insert(_TOTALS, [(*key, *sums) for key, sums in totals.items()], _ADD_TOTALS)
        runs = [
            (*map(columns.code, names), bodies.encrypt(RUNS, wire.dumps(names)), *sums)
            for names, sums in self._runs.items()
        ]
        sql.insert(_RUNS, runs, _ADD_RUNS)
