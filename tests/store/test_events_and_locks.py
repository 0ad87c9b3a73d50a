import asyncio
import subprocess
import sys

import pytest

from lockgate.store import SECRETS, sqlite_watch
from tests.support.processes import PATIENCE, eventually
from tests.support.stores import only_sqlite, sql


async def test_events_of_any_size_reach_everyone_once_and_in_order(place):
    here, there = await place.open(), await place.open()
    heard_here, heard_there = [], []
    here.subscribe("topic", heard_here.append)
    there.subscribe("topic", lambda event: 1 / 0)  # One broken subscriber harms no other.
    there.subscribe("topic", heard_there.append)
    events = [{"big": "\ud83d" + "x" * 2_000_000}, {"n": 2**70}, {}]

    for count, event in enumerate(events, 1):
        await here.publish("topic", event)
        assert heard_here == events[:count]
    await eventually(lambda: len(heard_there) == 3)
    await there.publish("topic", {"last": True})
    await eventually(lambda: {"last": True} in heard_here)
    assert heard_here == heard_there == [*events, {"last": True}]


async def test_changes_are_announced_until_one_unsubscribes(place):
    store, heard = await place.open(), []
    unsubscribe = store.subscribe("secret", heard.append)
    await store.put(SECRETS, "a", "1")
    await store.write(lambda tx: tx.add(SECRETS, "a", "2"))
    await store.delete(SECRETS, "a")
    await store.delete(SECRETS, "a")
    unsubscribe()
    unsubscribe()
    await store.put(SECRETS, "b", "1")
    assert heard == [{"key": "a"}] * 2


async def test_a_process_that_slept_through_a_sweep_is_told_to_resync(place):
    here, there = await place.open(), await place.open()
    heard = []
    there.subscribe("resync", heard.append)
    await here.publish("topic", {})
    await here.publish("topic", {})
    await sql(here, "UPDATE events SET time = 0")
    await here.sweep()
    assert await sql(here, "SELECT id FROM events") == [(2,)]

    heard.clear()
    await sql(here, "INSERT INTO events SELECT id + 5, time, origin, body FROM events")
    await eventually(lambda: heard)


async def test_a_lock_has_one_holder_within_and_between_processes(place):
    stores = [await place.open(), await place.open()]
    inside, seen = [], []

    async def hold(store):
        async with store.lock("refresh"), store.lock("another"):
            inside.append(store)
            await store.ping()
            seen.append(len(inside))
            inside.pop()

    await asyncio.gather(*map(hold, stores * 4))
    assert seen == [1] * 8


async def test_a_lock_is_freed_when_its_holder_dies_or_is_cancelled(place):
    store, other = await place.open(), await place.open()
    program = place.program(
        "async with store.lock('x'):\n    print(flush=True)\n    await asyncio.Future()"
    )
    child = await asyncio.create_subprocess_exec(*program, stdout=subprocess.PIPE)
    held = asyncio.Event()

    async def hold():
        async with store.lock("x"):
            held.set()
            await asyncio.Future()

    try:
        await child.stdout.readline()
        holder = asyncio.create_task(hold())
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(held.wait(), 0.3)
    finally:
        child.kill()
        await child.wait()
    await eventually(held.is_set)
    holder.cancel()
    async with asyncio.timeout(90), other.lock("x"):
        assert holder.cancelled()


@pytest.mark.parametrize("really", ["COMMIT", "ROLLBACK"])
async def test_after_a_commit_in_doubt_a_process_hears_its_event_if_it_happened(place, really):
    store, heard = await place.open(), []
    store.subscribe("topic", heard.append)

    def work(tx):
        def lose_the_answer(statement, *params):
            if statement != "COMMIT":
                return execute(statement, *params)
            del tx.sql.execute
            execute(really)
            raise ConnectionError

        execute, tx.sql.execute = tx.sql.execute, lose_the_answer
        tx.publish("topic", {"doubtful": True})

    with pytest.raises(ConnectionError):
        await store.write(work)
    await (await place.open()).publish("topic", {})
    await eventually(lambda: {} in heard)
    assert heard == [{"doubtful": True}] * (really == "COMMIT") + [{}]


@only_sqlite
@pytest.mark.skipif(sys.platform != "linux", reason="other systems poll")
async def test_an_idle_listener_does_not_poll_and_hears_at_once(place, monkeypatch):
    monkeypatch.setattr(sqlite_watch, "POLLS_BEFORE_WATCHING", 1)
    monkeypatch.setattr(sqlite_watch, "WATCH_SECONDS", 2 * PATIENCE)
    waits, heard, wait = [], [], sqlite_watch.Watch.wait
    monkeypatch.setattr(sqlite_watch.Watch, "wait", lambda it: waits.append(it) or wait(it))
    (await place.open()).subscribe("topic", heard.append)
    await eventually(lambda: len(waits) == 2)
    await asyncio.sleep(0.3)
    assert len(waits) == 2
    publisher = await asyncio.create_subprocess_exec(
        *place.program("await store.publish('topic', {})\nimport os; os._exit(0)")
    )
    await publisher.wait()
    await eventually(lambda: heard)
