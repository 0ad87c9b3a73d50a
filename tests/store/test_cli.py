import asyncio

import pytest

from lockgate.store import SECRETS, Store


def stored(project):
    async def read():
        store = await Store.open(project.home)
        try:
            return await store.items(SECRETS)
        finally:
            await store.close()

    return asyncio.run(read())


def test_a_secret_is_stored_listed_and_removed_and_never_shown(project):
    project.cli("secret", "set", "crm", stdin="\ufeffhunter2\r\nsecond line\r\n").ok()
    assert stored(project) == {"crm": "hunter2\nsecond line"}
    assert project.cli("secret", "list", "--json").json == [{"name": "crm"}]
    assert not any(b"hunter2" in file.read_bytes() for file in project.home.iterdir())

    project.cli("secret", "remove", "crm").ok()
    assert project.cli("secret", "remove", "crm").status == 1
    project.cli("secret", "rotate-key").ok()
    assert stored(project) == {}
    outcomes = [line.split()[2] for line in project.cli("log").out.splitlines()]
    assert outcomes == ["secret_set", "secret_removed", "sealing_key_rotated"]


def test_a_typed_secret_is_not_echoed(project):
    ran = project.on_terminal("secret", "set", "crm", answers=[("Value of crm", "hunter2")]).ok()
    assert "hunter2" not in ran.out
    assert stored(project) == {"crm": "hunter2"}


@pytest.mark.parametrize(
    ("name", "value"),
    [("crm", "\n"), ("crm", "a\0b"), ("crm", "x" * 70_000), ("a}b", "x")],
    ids=len,
)
def test_a_bad_value_leaves_the_old_one(project, name, value):
    project.cli("secret", "set", "crm", stdin="old").ok()
    assert project.cli("secret", "set", name, stdin=value).status == 2
    assert stored(project) == {"crm": "old"}


def test_an_empty_database_url_is_not_taken_for_sqlite(project):
    project.write(store="${DATABASE_URL}").variables["DATABASE_URL"] = ""
    assert "store_url_invalid" in project.cli("secret", "list").err
    project.write(store="${DATABASE_URL:-}").cli("secret", "list").ok()
