import asyncio
import time

import pytest

from lockgate.audit import Filter, chain
from lockgate.audit.bodies import Bodies, Body
from lockgate.config.limits import DAY
from lockgate.config.schema import Audit
from lockgate.model.record import Record
from tests.support.charts import chart_of
from tests.support.stores import sql


@pytest.fixture(autouse=True)
def short_steps(monkeypatch):
    monkeypatch.setattr(chain, "STEP", 3)


async def fill(place, days_old=lambda number: 0):
    """Records 1 to 8, by turns from two writers."""
    store = await place.open()
    logs = [await place.log(store, audit=Audit(retention_days=30)) for _ in range(2)]
    for n in range(1, 9):
        then = time.time() - days_old(n) * DAY
        record = Record(time=then, tool=f"tool{n}", outcome="ok", run=f"run{n}")
        await logs[n % 2].commit(record)
    return store, logs[0]


async def test_each_writer_has_a_head(place):
    _, log = await fill(place)
    verdict = await log.verify()
    assert (verdict.records, verdict.faults) == (8, [])
    assert sorted(head.id for head in verdict.heads) == [7, 8]


TAMPERING = {
    "UPDATE audit SET body = (SELECT body FROM audit WHERE id = 2) WHERE id = 4": (4, "edited"),
    "UPDATE audit SET body = 'not JSON' WHERE id = 8": (8, "edited"),
    "UPDATE audit SET writer = 'other' WHERE id = 8": (8, "edited"),
    "UPDATE audit SET tool = 1 WHERE id = 5": (5, "search columns"),
    "UPDATE audit SET shown = 0 WHERE id = 5": (5, "hidden"),
    "UPDATE audit SET id = 9 WHERE id = 2": (2, "removed"),
    "DELETE FROM audit WHERE id = 1": (1, "removed"),
    "DELETE FROM audit WHERE id IN (4, 5)": (4, "removed, with the 1 after it"),
    "DELETE FROM audit WHERE id = 8": (8, "removed"),
    "DELETE FROM audit WHERE id IN (2, 4, 6, 8)": (2, "removed"),  # A whole chain.
    "DELETE FROM audit": (1, "removed, with the 7 after it"),
    "DELETE FROM audit_totals": (1, "by time"),
    "UPDATE audit_totals SET first_id = 3": (1, "by time"),
    "DELETE FROM records WHERE kind = 'audit'": (0, "removed"),
}


@pytest.mark.parametrize("statement", TAMPERING)
async def test_a_change_is_found_even_after_the_log_has_gone_on(place, statement):
    store, log = await fill(place)
    await sql(store, statement)
    await log.commit(Record(time=time.time()))
    fault = (await log.verify()).faults[0]
    number, words = TAMPERING[statement]
    assert fault.id == number
    assert words in fault.problem


async def test_kept_heads_show_a_store_that_was_put_back(place):
    store, log = await fill(place)
    earlier = await store.get(chain.BOUNDS, "")
    await log.commit(Record(time=time.time()))
    heads = (await log.verify()).heads
    assert (await log.verify(heads)).faults == []

    await sql(store, "DELETE FROM audit WHERE id > 8")
    await store.put(chain.BOUNDS, "", earlier)
    assert (await log.verify()).faults == []
    assert [fault.id for fault in (await log.verify(heads)).faults] == [9]


async def test_only_an_outcome_may_hide_an_intent(place):
    store = await place.open()
    log = await place.log(store)
    for call, outcome in (("a", "sent"), ("b", "sent"), ("a", "ok")):
        await log.commit(Record(time=time.time(), call=call, outcome=outcome))
    assert (await log.verify()).faults == []
    await sql(store, "UPDATE audit SET shown = 0 WHERE id = 2")
    assert [fault.id for fault in (await log.verify()).faults] == [2]


async def test_a_log_in_use_raises_no_false_alarm(place):
    reader, writers = await place.log(), [await place.log() for _ in range(2)]

    async def write(log):
        for call in range(40):
            for outcome in ("sent", "ok"):
                await log.commit(Record(time=time.time(), call=str(call), outcome=outcome))

    writing = asyncio.gather(*map(write, writers))
    while not writing.done():
        assert (await reader.verify()).faults == []
    await writing
    assert (await reader.verify()).records == 160


async def test_retention_removes_the_old_and_leaves_a_log_that_verifies(place):
    _, log = await fill(place, lambda number: 40 if number <= 5 else 20)
    heads = (await log.verify()).heads
    assert (await log.prune(), await log.prune()) == (5, 0)
    assert [record.tool async for record in log.export()] == ["tool6", "tool7", "tool8", None, None]
    assert [run.run for run in (await log.runs()).items] == ["run8", "run7", "run6"]
    assert (
        sum(p.calls for p in (await chart_of(log, Filter(since=time.time() - 50 * DAY))).points)
        == 3
    )
    verdict = await log.verify(heads)
    assert (verdict.records, verdict.faults) == (5, [])


async def test_a_writer_goes_on_after_its_whole_chain_has_aged_out(place):
    _, log = await fill(place, lambda number: 40)
    assert await log.prune() == 8
    await log.commit(Record(time=time.time()))
    verdict = await log.verify()
    assert ([head.id for head in verdict.heads], verdict.faults) == ([12], [])


async def test_backdating_a_record_does_not_get_it_removed(place):
    store, log = await fill(place)
    await sql(store, "UPDATE audit SET time = 0, body = ? WHERE id = 1", b'{"time":0}')
    await sql(store, "UPDATE audit SET time = 0 WHERE id = 2")
    assert await log.prune() == 0
    assert [fault.id for fault in (await log.verify()).faults] == [1, 2]


@pytest.mark.parametrize("payload", [b"", b"0" * 24 + b'["forged",null,null]'])
async def test_a_payload_can_go_without_breaking_the_chain_but_not_unnoticed(place, payload):
    store, log = await fill(place)
    await log.commit(Record(time=time.time(), tool="mail", arguments={"to": "an"}, result="sent"))
    heads, bodies = (await log.verify()).heads, Bodies(store.key("audit records"))
    [(writer, data)] = await sql(store, "SELECT writer, body FROM audit WHERE id = 9")
    signed = bodies.open(writer, data).signed
    assert b'"an"' not in signed and b'"sent"' not in signed
    without = bodies.seal(writer, Body(signed, payload))
    await sql(store, "UPDATE audit SET body = ? WHERE id = 9", without)
    await log.commit(Record(time=time.time()))
    faults = (await log.verify(heads)).faults
    assert faults == [chain.Fault(9, "had its arguments, result or detail changed")]
    assert (await log.query(Filter(tool="mail"))).items[0].result is None
