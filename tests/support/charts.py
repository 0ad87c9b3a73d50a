"""A chart from an audit log, without the console's survey around it."""

import time

from lockgate.audit import charts
from lockgate.config.limits import DAY


async def chart_of(log, wanted, points=48):
    """What one step counts over the filter's period, which by default is the last day."""
    until = time.time() if wanted.until is None else wanted.until
    since = until - DAY if wanted.since is None else wanted.since
    counts = charts.Counts(axis := charts.Axis.of(since, until, points))
    groups, rest = await log._store.report(
        lambda tx: charts.count(tx.sql, log._columns, wanted, axis)
    )
    counts.add(groups)
    return counts.chart(partial=rest is not None)
