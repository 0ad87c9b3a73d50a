"""Calls, errors and latency over time. A chart counts exactly the calls that its filter lists."""

import math
from collections import Counter
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from lockgate.audit import rows
from lockgate.audit.queries import MAX_ID, Filter, condition
from lockgate.audit.rows import HOUR, MINUTE, Columns
from lockgate.config.limits import CHART_INDEXED, CHART_RECORDS, DAY
from lockgate.model.record import Record
from lockgate.store.database import Connection, Row

_STEPS = (*(n * MINUTE for n in (1, 2, 5, 10, 15, 30)), *(n * HOUR for n in (1, 2, 3, 6, 12)))


class Point(Struct):
    start: float
    end: float
    calls: int = 0
    errors: int = 0
    refused: int = 0
    p50: float | None = None  # Milliseconds, within a tenth.
    p95: float | None = None
    p99: float | None = None


class Chart(Struct):
    step: int  # Seconds per point. The first and the last may have fewer.
    points: list[Point]
    partial: bool  # Only the newest of the matching calls were counted.
    p50: float | None = None  # Over the whole period.
    p95: float | None = None


class Axis(Struct, frozen=True):
    """A period, cut at round times."""

    since: float
    until: float
    step: int
    origin: int  # The round time at or before `since`.

    @classmethod
    def of(cls, since: float, until: float, points: int, utc_offset: int = 0) -> "Axis":
        """About `points` steps. `utc_offset` is the viewer's, so that a day is their day."""
        width = max(until - since, 1) / points
        step = next((it for it in _STEPS if it >= width), math.ceil(width / DAY) * DAY)
        shift = utc_offset // HOUR * HOUR  # Totals are kept by the hour.
        return cls(since, until, step, int((since + shift) // step) * step - shift)

    def index(self, time: float) -> int:
        return int((time - self.origin) // self.step)


class Counts:
    """Adds up groups of calls: each a step's index, a speed, and its calls, errors and refusals."""

    def __init__(self, axis: Axis) -> None:
        self._axis = axis
        self._starts = range(axis.origin, max(math.ceil(axis.until), axis.origin + 1), axis.step)
        self._sums = [[0, 0, 0] for _ in self._starts]
        self._speeds = [Counter[int]() for _ in self._starts]

    def add(self, groups: Iterable[Row]) -> None:
        for group in groups:
            index, speed, calls, errors, refused = map(int, group[:5])
            index = min(index, len(self._sums) - 1)
            sums = self._sums[index]
            sums[:] = sums[0] + calls, sums[1] + errors, sums[2] + refused
            if speed != rows.UNTIMED:
                self._speeds[index][speed] += calls

    def add_records(self, records: Iterable[Record]) -> None:
        for it in (it for it in records if it.kind == "call"):
            place = self._axis.index(it.time), rows.speed_class(it.ms)
            self.add([(*place, 1, it.outcome in rows.ERRORS, it.outcome == rows.REFUSED)])

    def chart(self, *, partial: bool) -> Chart:
        axis, points, whole = self._axis, [], Counter[int]()
        for start, sums, speeds in zip(self._starts, self._sums, self._speeds, strict=True):
            point = Point(max(start, axis.since), min(start + axis.step, axis.until), *sums)
            point.p50, point.p95, point.p99 = (_quantile(speeds, it) for it in (0.5, 0.95, 0.99))
            points.append(point)
            whole.update(speeds)
        return Chart(axis.step, points, partial, _quantile(whole, 0.5), _quantile(whole, 0.95))


def count(
    sql: Connection, columns: Columns, wanted: Filter, axis: Axis, before: int = MAX_ID
) -> tuple[list[Row], int | None]:
    """Groups for Counts, and if older calls are left, the id before which they lie."""
    calls = replace(wanted, kind="call", since=axis.since, until=axis.until)
    if not (facets := calls.names.keys() - {"kind"}):
        return _from_totals(sql, columns, calls, axis), None
    most = CHART_INDEXED if facets - {"outcome"} in ({"caller"}, {"server"}) else CHART_RECORDS
    if sql.dialect != "sqlite":  # There each call costs a page of the table, whatever the filter.
        most //= 4
    groups = _from_records(sql, columns, calls, axis, before, most)
    return groups, min(it[5] for it in groups) if sum(it[2] for it in groups) >= most else None


def _from_totals(sql: Connection, columns: Columns, calls: Filter, axis: Axis) -> list[Row]:
    """Whole hours and minutes come from the totals, and the ends from the records."""
    first, last = _up(axis.since, MINUTE), int(axis.until // MINUTE) * MINUTE
    oldest = sql.execute("SELECT id, time FROM audit ORDER BY id LIMIT 1")
    if oldest and oldest[0][0] > 1:  # That hour's totals still count what was pruned.
        first = max(first, _up(oldest[0][1], HOUR))
    if first >= last:
        return _from_records(sql, columns, calls, axis)
    # Left to itself, SQLite would read every record for these few.
    index = "INDEXED BY audit_open_intents" if sql.dialect == "sqlite" else ""
    groups = sql.execute(
        f"SELECT {_index(axis)}, {rows.UNTIMED}, COUNT(*), 0, 0 FROM audit {index}"
        " WHERE shown = 1 AND intent IS NOT NULL AND time >= ? AND time < ? GROUP BY 1",
        *(first, last),
    )
    for since, until in ((axis.since, first), (last, axis.until)):
        if since < until:
            end = replace(calls, since=since, until=until, ids=None)
            groups += _from_records(sql, columns, end, axis)
    pieces = [(MINUTE, first, last)]
    if axis.step >= HOUR and (start := _up(first, HOUR)) < (stop := last // HOUR * HOUR):
        pieces = [(MINUTE, first, start), (HOUR, start, stop), (MINUTE, stop, last)]
    for piece in pieces:
        groups += sql.execute(
            f"SELECT (start - ({axis.origin})) / {axis.step}, speed,"
            " SUM(calls), SUM(errors), SUM(refused)"
            " FROM audit_totals WHERE span = ? AND start >= ? AND start < ? GROUP BY 1, 2",
            *piece,
        )
    return groups


def _from_records(
    sql: Connection,
    columns: Columns,
    wanted: Filter,
    axis: Axis,
    before: int = MAX_ID,
    most: int = MAX_ID,
) -> list[Row]:
    where, params = condition(sql, columns, wanted, before=before)
    errors = ",".join(str(columns.hash(outcome)) for outcome in rows.ERRORS)
    return sql.execute(
        f"SELECT {_index(axis)}, speed, COUNT(*), COUNT(*) FILTER (WHERE outcome IN ({errors})),"
        f" COUNT(*) FILTER (WHERE outcome = {columns.hash(rows.REFUSED)}), MIN(id)"
        f" FROM (SELECT id, time, speed, outcome FROM audit WHERE {where}"
        f" ORDER BY id DESC LIMIT {most}) AS newest GROUP BY 1, 2",
        *params,
    )


def _index(axis: Axis) -> str:
    # SQLite may lack FLOOR, and CAST truncates there but rounds in PostgreSQL. ROUND is in both,
    # and the small offset avoids ties, which they round differently.
    return f"ROUND((time - ({axis.origin}) + 0.0000001) / {axis.step} - 0.5)"


def _up(time: float, span: int) -> int:
    return math.ceil(time / span) * span


def _quantile(speeds: Counter[int], fraction: float) -> float | None:
    left = speeds.total() * fraction
    for speed in sorted(+speeds):
        left -= speeds[speed]
        if left <= 0:
            return rows.typical_ms(speed)
    return None
