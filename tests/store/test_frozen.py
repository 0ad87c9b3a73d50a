"""A store that an earlier version wrote still works. See freeze.py."""

import contextlib
import json
import re
import sqlite3
from typing import Any

import msgspec
import psycopg
import pytest

from lockgate.audit import Filter
from lockgate.auth.keys import ApiKeys
from lockgate.model.caller import Caller
from lockgate.model.record import Record
from lockgate.store import SECRETS, migrations
from lockgate.store.records import encode
from lockgate.store.sealing import SCHEDULE
from tests.store.freeze import FROZEN, SAMPLE, tables
from tests.support.stores import sql


@pytest.fixture(params=range(1, len(migrations.STEPS) + 1))
def thawed(request, project, store_url):
    script = FROZEN / f"{request.param}.{'postgres' if store_url else 'sqlite'}.sql"
    if store_url:
        with psycopg.connect(store_url) as database:
            database.execute(script.read_bytes())
        return project.write(store=store_url)
    with contextlib.closing(sqlite3.connect(project.home / "lockgate.db")) as database:
        database.executescript(script.read_text("utf-8"))
    return project.write()


def covers(new, old):
    """Whether all that was stored has been read. A later version may add fields."""
    if isinstance(old, dict):
        return all(name in new and covers(new[name], value) for name, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(covers, new, old))
    return new == old


@pytest.mark.parametrize("dialect", ["sqlite", "postgres"])
def test_the_newest_dump_has_every_kind_of_record(dialect):
    script = (FROZEN / f"{len(migrations.STEPS)}.{dialect}.sql").read_text("utf-8")
    assert set(re.findall(r'records"? VALUES ?\(\'(\w+)\'', script)) == tables().keys()


async def test_every_record_reads_whole_and_what_was_approved_holds(thawed, place, monkeypatch):
    place.folder = thawed.home
    store, known = await place.open(), tables()
    kinds = [kind for (kind,) in await sql(store, "SELECT DISTINCT kind FROM records")]
    assert kinds
    for table in (known[kind] for kind in kinds):
        typed = await store.items(table)
        stored = await store.items(msgspec.structs.replace(table, type=Any))
        assert covers(json.loads(encode(typed)), stored), table.kind
    await sql(store, "DELETE FROM records WHERE key = ?", SAMPLE.encode())

    async with thawed.core() as core:
        assert [(it["name"], it["state"]) for it in core.status()] == [("peer", "trusted")]
        assert list(core.catalog(Caller()).tools) == ["peer_echo"]

        secrets, audit = await store.items(SECRETS), core.audit
        assert (await ApiKeys(store, audit).verify(secrets["key"])).user == "an"
        assert store.digest(b"x") == secrets["digest"]
        rotated = (await store.get(SCHEDULE, "")).since
        with monkeypatch.context() as then:
            then.setattr("time.time", lambda: rotated + 60)
            assert store.unseal(secrets["sealed"], b"context") == b"state"

        await audit.commit(Record(time=rotated, run="r"))
        assert (await audit.verify()).faults == []
        [write] = (await audit.query(Filter(tool="write"))).items
        assert (write.outcome, write.arguments) == ("ok", ["\ud83d", 2**70])
        assert [run.calls for run in (await audit.runs(Filter(run="r"))).items] == [2]
