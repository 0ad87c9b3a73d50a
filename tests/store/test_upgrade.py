"""From the store of version 1, as the first release wrote it, to today's."""

import asyncio
import contextlib
import json
import os
import signal
import sqlite3
import subprocess
import sys
from typing import Any
from unittest import mock

import msgspec
import psycopg
import pytest

from lockgate.audit.retention import CLOCK, Clock
from lockgate.config.limits import DAY
from lockgate.config.schema import Audit
from lockgate.protocol.errors import ConfigError
from lockgate.store import SECRETS, database, postgres, sqlite
from tests.store.freeze import FROZEN, tables
from tests.support.processes import eventually
from tests.support.stores import only_postgres, only_sqlite, sql, stored_bytes

# In an audit record, a run's names, an API key's record, and a record that had been deleted.
PLAIN = (b'"tool":"write"', b'["r",', b'"user":"an"', b"long deleted")

KILLED_AT = """
import os, signal, sys
from lockgate import cli
from lockgate.store import postgres, sqlite

def watch(cls, execute):
    def watched(self, statement, *params):
        if sys.argv[1] in statement:
            os.kill(os.getpid(), signal.SIGKILL)
        return execute(self, statement, *params)
    cls.execute = watched

for cls in (postgres.PostgresConnection, sqlite.SqliteConnection):
    watch(cls, cls.execute)
cli.main(sys.argv[2:])
"""


class Old:
    def __init__(self, project, url):
        self.project, self.url = project.write(**({"store": url} if url else {})), url
        script = (FROZEN / f"1.{'postgres' if url else 'sqlite'}.sql").read_text("utf-8")
        with self.connect() as db:
            if url:
                db.execute(script.encode())
            else:
                db.executescript("PRAGMA journal_mode = WAL; PRAGMA secure_delete = OFF;" + script)
                deleted = ("long deleted " * 50_000,)
                db.execute("INSERT INTO records VALUES ('gone', '', ?, NULL)", deleted)
                db.execute("DELETE FROM records WHERE kind = 'gone'")
            self.records = db.execute("SELECT kind, key, value FROM records").fetchall()
            self.audit = db.execute("SELECT id, writer, mac, body, shown FROM audit").fetchall()
        self.audit.sort()

    def connect(self):
        if self.url:
            return psycopg.connect(self.url, autocommit=True)
        file = self.project.home / "lockgate.db"
        return contextlib.closing(sqlite3.connect(file, isolation_level=None))

    def version(self):
        with self.connect() as db:
            return db.execute("SELECT MAX(version) FROM lockgate_versions").fetchone()[0]

    async def check_whole(self, place):
        project = self.project
        heads = {it[1]: {"id": it[0], "writer": it[1], "mac": it[2].hex()} for it in self.audit}
        (project.folder / "heads.json").write_text(json.dumps({"heads": list(heads.values())}))
        verdict = (await project.acli("log", "--verify", "--heads", "heads.json", "--json")).ok()
        assert verdict.json["records"] == len(self.audit) > 3
        lines = (await project.acli("log", "--json")).ok().out.splitlines()
        expected = [json.loads(body) for *_, body, shown in self.audit if shown]
        for line, record in zip(lines, expected, strict=True):
            del record["time"]
            assert record.items() <= json.loads(line).items()

        place.folder = project.home
        store, known = await place.open(), tables()
        assert len(await sql(store, "SELECT kind FROM records")) == len(self.records)
        for kind, key, value in self.records:
            now = await store.get(msgspec.structs.replace(known[kind], type=Any), key.decode())
            assert now is not None
            with contextlib.suppress(ValueError):  # Some were encrypted already.
                assert now == json.loads(value)
        assert (await store.get(SECRETS, "digest")) == store.digest(b"x")


@pytest.fixture
def old(project, store_url):
    return Old(project, store_url)


async def test_everything_is_kept_and_nothing_stays_in_plain_text(old, place, request):
    before = stored_bytes(old.project, old.url, request)
    assert [text in before for text in PLAIN] == [True, True, True, not old.url]
    await old.check_whole(place)
    after = stored_bytes(old.project, old.url, request)  # With the store still open.
    assert [text for text in PLAIN if text in after] == []


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.parametrize(
    ("statement", "version"),
    [("RENAME TO audit", 1), ("COMMIT", 1), ("COALESCE(MAX(id), 0) FROM events", 2)],
    ids=["midway", "before the commit", "before the scrub"],
)
async def test_a_migration_that_is_killed_loses_nothing(old, place, request, statement, version):
    command = [sys.executable, "-c", KILLED_AT, statement, *old.project.arguments("log")]
    assert subprocess.run(command, env=old.project.env).returncode == -signal.SIGKILL
    assert old.version() == version
    await old.check_whole(place)
    after = stored_bytes(old.project, old.url, request)
    assert [text for text in PLAIN if text in after] == []


async def test_processes_that_start_at_once_migrate_once(old, place):
    place.folder = old.project.home
    *python, program = place.program("pass")
    program = program.replace("asyncio.run(", "print(flush=True); input(); asyncio.run(")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    racers = [await asyncio.create_subprocess_exec(*python, program, **pipes) for _ in range(3)]
    for racer in racers:
        await racer.stdout.readline()
    await asyncio.gather(*(racer.communicate(b"\n") for racer in racers))
    assert [racer.returncode for racer in racers] == [0, 0, 0]
    await old.check_whole(place)


async def test_a_start_waits_for_a_migration_however_long(old, place, monkeypatch, caplog):
    for module in (database, postgres, sqlite):
        monkeypatch.setattr(module, "LOCK_SECONDS", 1)
    place.folder = old.project.home
    with contextlib.ExitStack() as migrating:
        if old.url:
            db = migrating.enter_context(old.connect())
            db.execute(f"BEGIN; SELECT pg_advisory_xact_lock({postgres.WRITE_LOCK})")
        else:
            migrating.enter_context(
                contextlib.closing(sqlite.Sqlite(place.folder).connect())
            ).begin()
        opening = asyncio.create_task(place.open())
        await eventually(lambda: "Waiting to upgrade the store" in caplog.text or opening.done())
        assert "process" in caplog.text and "another process" not in caplog.text
    await opening
    assert old.version() == 2


async def test_a_wrong_key_changes_nothing(old, monkeypatch):
    monkeypatch.setenv("LOCKGATE_SECRET_KEY", "another key, just as long as the first")
    assert "secret_key_wrong" in (await old.project.acli("log")).err
    assert old.version() == 1


async def test_an_edit_from_before_the_migration_still_shows(old):
    with old.connect() as db:
        db.execute("UPDATE audit SET body = REPLACE(body, 'peer', 'reep') WHERE id = 1")
    ran = await old.project.acli("log", "--verify", "--json")
    assert (ran.status, [fault["id"] for fault in ran.json["faults"]]) == (3, [1])


@only_postgres
async def test_it_is_refused_while_an_older_replica_runs(old, place):
    with old.connect() as replica:
        replica.execute("SELECT id, origin, body FROM events WHERE id > %s ORDER BY id", [0])
        with pytest.raises(ConfigError, match="store_in_use"):
            await place.open()
    assert old.version() == 1


@only_sqlite
def test_it_is_refused_while_an_older_process_has_the_file_open(old):
    with old.connect() as db:
        db.execute("SELECT id, origin, body FROM events").fetchall()
        refused = old.project.run("log")
    assert (refused.status, old.version()) == (2, 1)
    assert "store_in_use" in refused.err
    assert f"process {os.getpid()}" in refused.err or sys.platform == "win32"
    old.project.cli("log").ok()
    assert old.version() == 2


@only_sqlite
async def test_an_older_process_can_add_no_plain_text(old):
    (await old.project.acli("log")).ok()
    with old.connect() as db, pytest.raises(sqlite3.OperationalError, match="value"):
        db.execute("INSERT INTO records (kind, key, value) VALUES ('run', '', '{}')")


async def test_its_records_get_the_longest_retention_and_one_period_s_grace(old, place):
    place.folder = old.project.home
    store = await place.open()
    short = await place.log(store, audit=Audit(retention_days=1))
    long = await place.log(store, file="prod.toml", audit=Audit(retention_days=5))
    start = max(json.loads(body)["time"] for *_, body, _ in old.audit)

    async def prune(log, *, began, now):
        await store.put(CLOCK, "", Clock(start + began * DAY, start + now * DAY))
        with mock.patch("time.time", lambda: start + now * DAY):
            return await log.prune()

    assert await prune(short, began=2.5, now=3) == 0
    assert await prune(long, began=2.5, now=3) == 0
    assert await prune(short, began=2.5, now=4) == 0
    assert await prune(short, began=2.5, now=6) == len(old.audit)
    assert (await short.verify()).faults == []
