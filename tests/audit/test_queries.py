"""Every search is compared with the same search done in plain Python."""

import asyncio
import contextlib
import random
import statistics

import pytest

from lockgate.audit import Filter, charts, cursors
from lockgate.audit.rows import Columns
from lockgate.model.record import Record
from lockgate.store import Store
from lockgate.store.sqlite import Sqlite
from tests.support.charts import chart_of

START = 1_800_000_000  # On the hour.
NAMES = {
    "kind": ["call", "call", "call", "login"],
    "caller": ["an", "bo", "An"],
    "agent": ["support", None],
    "server": ["crm", "files"],
    "tool": ["find", "delete", "%"],
    "outcome": ["ok", "ok", "error", "failed", "refused"],
    "run": [f"run{number}" for number in range(12)],
}


@pytest.fixture
async def filled(place):
    log, chance, records = await place.log(), random.Random(1), []
    for number in range(1200):
        names = {facet: chance.choice(choices) for facet, choices in NAMES.items()}
        # Not in order of time, as with slow calls and replicas' clocks.
        time = START + number * 30 + chance.randrange(4000)
        records.append(Record(time=float(time), ms=chance.lognormvariate(3, 1), **names))
        log.add(records[-1])
        if number % 100 == 99:
            await log.flush()
    return log, records


def matching(records, wanted):
    return [
        record
        for record in records
        if all(getattr(record, facet) == name for facet, name in wanted.names.items())
        and (wanted.since or 0) <= record.time < (wanted.until or 2**40)
    ]


async def pages(fetch, wanted, **options):
    page = await fetch(wanted, **options)
    items = page.items
    while page.next is not None:
        page = await fetch(wanted, cursor=page.next, **options)
        assert page.items
        items += page.items
    return items


async def test_filters_and_pages(filled):
    log, records = filled
    chance = random.Random(2)
    for _ in range(40):
        facets = chance.sample(list(NAMES), chance.randrange(4))
        since, until = sorted(START + chance.randrange(40_000) for _ in range(2))
        period = chance.choice([{}, {"since": since}, {"since": since, "until": until}])
        wanted = Filter(**{facet: chance.choice(NAMES[facet]) for facet in facets}, **period)
        expected = matching(records, wanted)
        assert await pages(log.query, wanted, limit=150) == expected[::-1], wanted
        assert await pages(log.query, wanted, limit=150, oldest_first=True) == expected
        last = log.reader.latest(wanted, 7, follow=False)
        assert [line.record async for line in last] == expected[-7:]
    assert [record async for record in log.export()] == records
    assert (await log.query(Filter(since=1e300), cursor=10**30)).items == []


async def test_runs(filled):
    log, records = filled
    runs = await pages(log.runs, Filter(caller="an"), limit=5)
    keys = dict.fromkeys((r.run, r.agent) for r in reversed(records) if r.caller == "an")
    assert [(run.run, run.agent) for run in runs] == list(keys)
    for run in runs:
        own = [r for r in records if (r.run, r.caller, r.agent) == (run.run, "an", run.agent)]
        outcomes = [r.outcome for r in own if r.kind == "call"]
        assert run.started == min(r.time for r in own)
        assert run.ended == pytest.approx(max(r.time + r.ms / 1000 for r in own), abs=1e-4)
        assert (run.calls, run.refused) == (len(outcomes), outcomes.count("refused"))
        assert run.errors == outcomes.count("error") + outcomes.count("failed")


async def test_charts(filled, monkeypatch):
    log, records = filled
    for names in ({}, {"server": "crm"}):
        for hours, points, step in ((12, 6, 7200), (2, 24, 300)):
            wanted = Filter(since=START, until=START + hours * 3600, **names)
            chart = await chart_of(log, wanted, points=points)
            assert (chart.step, len(chart.points), chart.partial) == (step, points, False)
            for point in chart.points:
                period = Filter(kind="call", since=point.start, until=point.start + step, **names)
                calls = matching(records, period)
                assert point.calls == len(calls)
                assert point.errors == sum(r.outcome in ("error", "failed") for r in calls)
                assert point.refused == sum(r.outcome == "refused" for r in calls)
                median = statistics.median_low(r.ms for r in calls) if calls else None
                assert point.p50 == (median and pytest.approx(median, rel=0.1))
    monkeypatch.setattr(charts, "CHART_RECORDS", 10)
    assert not (await chart_of(log, wanted)).partial
    assert (await chart_of(log, Filter(since=START, until=wanted.until, outcome="ok"))).partial
    monkeypatch.setattr(charts, "CHART_INDEXED", 10)
    assert (await chart_of(log, wanted)).partial


@pytest.mark.parametrize("facet", ["caller", "server"])
async def test_the_chart_of_a_caller_or_a_server_reads_no_row_in_sqlite(tmp_path, facet):
    await (await Store.open(tmp_path)).close()
    sql, statements = Sqlite(tmp_path).connect(), []
    with contextlib.closing(sql):
        sql._db.set_trace_callback(statements.append)
        wanted = Filter(**{facet: "x"}, outcome="ok")
        charts.count(sql, Columns(b"key"), wanted, charts.Axis.of(START, START + 3600, 10))
        plan = sql.execute(f"EXPLAIN QUERY PLAN {statements[-1]}")
    assert f"COVERING INDEX audit_by_{facet}" in str(plan)


async def test_a_write_is_shown_once(place):
    log = await place.log()
    for call in ("done", "lost"):
        await log.commit(Record(time=START, call=call, outcome="sent", run="r"))
    log.add(Record(time=START, call="done", outcome="ok", run="r"))
    await log.flush()
    shown = [(record.call, record.outcome) async for record in log.export()]
    assert shown == [("lost", "sent"), ("done", "ok")]
    assert [r.call for r in (await log.query(Filter(outcome="sent"))).items] == ["lost"]


async def test_following_misses_nothing_from_other_writers(place, monkeypatch):
    monkeypatch.setattr(cursors, "FOLLOW_SECONDS", 0.01)
    reader, writers = await place.log(), [await place.log() for _ in range(2)]
    for tool in ("older", "last"):
        await reader.commit(Record(time=START, server="crm", tool=tool))
    lines = reader.reader.latest(Filter(server="crm"), 1, follow=True)
    following = (line.record async for line in lines)
    assert (await anext(following)).tool == "last"

    async def write(log, name):
        for number in range(15):
            await log.commit(Record(time=START, server="crm", tool=f"{name}{number}"))
            log.add(Record(time=START, server="other"))

    async def read():
        return {(await anext(following)).tool for _ in range(30)}

    seen, *_ = await asyncio.gather(read(), *map(write, writers, "ab"))
    assert seen == {f"{name}{number}" for name in "ab" for number in range(15)}
