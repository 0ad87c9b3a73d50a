import asyncio
import time

import pytest
from msgspec import Struct

from lockgate.protocol.errors import LockgateError
from lockgate.store import SECRETS, Table
from tests.support.stores import sql

COUNTS = Table("count", int)
ODD_KEYS = ["", "nul\0", "half \ud83d", "100%_'?", "é😀", "\uffff"]


class Thing(Struct):
    names: frozenset[str]
    data: bytes
    extra: dict


async def test_records_come_back_as_they_were_put(place):
    store, things = await place.open(), Table("thing", Thing)
    thing = Thing(frozenset({"\ud83d"}), b"\0\xff", {"\udc00\0": [2**200, -(2**63), 0.1, None]})
    for key in ODD_KEYS:
        await store.put(things, key, thing)
    await store.close()

    store = await place.open()
    assert await store.items(things) == dict.fromkeys(ODD_KEYS, thing)
    assert await store.get(things, "nul\0") == thing
    assert await store.get(things, "nul") is None
    assert await store.items(COUNTS) == {}


async def test_a_prefix_is_not_a_pattern(place):
    store = await place.open()
    for key in ("a%", "a%😀", "ab", "A%", "a"):
        await store.put(COUNTS, key, 1)
    assert list(await store.items(COUNTS, "a%")) == ["a%", "a%😀"]


async def test_an_expired_record_is_absent_and_then_swept(place):
    store = await place.open()
    for key in ("old", "reused"):
        await store.put(COUNTS, key, 1, expires=time.time() - 1)
    await store.put(COUNTS, "live", 2, expires=time.time() + 3600)

    assert await store.get(COUNTS, "old") is None
    assert await store.items(COUNTS) == {"live": 2}
    assert not await store.delete(COUNTS, "old")
    assert not await store.write(lambda tx: tx.add(COUNTS, "live", 3))
    assert await store.write(lambda tx: tx.add(COUNTS, "reused", 0))
    await store.sweep()
    assert await sql(store, "SELECT COUNT(*) FROM records WHERE kind = 'count'") == [(2,)]
    assert await store.delete(COUNTS, "live")
    assert await store.items(COUNTS) == {"reused": 0}


async def test_an_exception_undoes_the_transaction_and_its_events(place):
    store, heard = await place.open(), []
    store.subscribe("secret", heard.append)

    def work(tx):
        tx.put(SECRETS, "a", "b")
        raise TimeoutError("the caller's own")

    with pytest.raises(TimeoutError, match="the caller's own"):
        await store.write(work)
    assert await store.items(SECRETS) == {}
    assert heard == []


async def test_processes_that_start_together_lose_no_update(place):
    program = place.program(
        "counts = Table('count', int)\n"
        "for _ in range(40):\n"
        "    await store.write(lambda tx: tx.put(counts, 'n', (tx.get(counts, 'n') or 0) + 1))"
    )
    children = [await asyncio.create_subprocess_exec(*program) for _ in range(4)]
    assert [await child.wait() for child in children] == [0] * 4
    assert await (await place.open()).get(COUNTS, "n") == 160


async def test_of_many_who_add_one_key_one_wins(place):
    stores = await asyncio.gather(*(place.open() for _ in range(4)))
    assert (
        sum(
            await asyncio.gather(
                *(store.write(lambda tx: tx.add(COUNTS, "once", 1)) for store in stores * 5)
            )
        )
        == 1
    )


async def test_secrets_and_events_are_unreadable_at_rest_and_cannot_be_moved(place):
    store = await place.open()
    await store.put(SECRETS, "an", "hunter2")
    await store.put(SECRETS, "bo", "other")
    await store.publish("answer", {"password": "hunter2"})
    stored = await sql(store, "SELECT encrypted FROM records UNION ALL SELECT body FROM events")
    assert len(stored) > 4
    assert not any(b"hunter2" in value for (value,) in stored)

    await sql(
        store,
        "UPDATE records SET encrypted = (SELECT encrypted FROM records WHERE key = ?)"
        " WHERE key = ?",
        *(b"an", b"bo"),
    )
    with pytest.raises(LockgateError, match="store_damaged"):
        await store.get(SECRETS, "bo")
