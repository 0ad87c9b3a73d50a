"""A process or a legacy session for each user: capped, and ended when idle."""

import asyncio

import pytest

from lockgate.host.request import Request
from lockgate.model.caller import Caller
from lockgate.protocol.errors import RpcError
from tests.support.fakes import Fake
from tests.support.processes import eventually


@pytest.fixture(params=["process", "session"])
async def fake(request, project, tmp_path):
    """An approved per-user server, with room for two users."""
    made = Fake(tmp_path / "fake", "legacy")
    with made.serve() as url:
        entry = made.entry() if request.param == "process" else {"url": url}
        project.write(servers={"s": entry | {"per_user": True}}, limits={"connections": 2})
        await project.aapprove()
        yield made


async def call(core, user, tool="s_echo"):
    """The code of the call's failure, if it fails."""
    request = Request(caller=Caller(user=user), method="tools/call", params={"name": tool})
    return (await core.handle(request)).get("_meta", {}).get("lockgate/error", {}).get("code")


async def test_each_user_has_their_own_up_to_the_cap_and_until_idle(project, fake):
    async with project.core() as core:
        server, before = core.servers["s"], len(fake.received("initialize"))
        assert [await call(core, user) for user in ("an", "bo", "an")] == [None] * 3
        assert len(fake.received("initialize")) == before + 2

        busy = asyncio.gather(*(call(core, user, "s_block") for user in ("an", "bo")))
        await eventually(lambda: len(fake.calls("block")) == 2)
        with pytest.raises(RpcError, match="overloaded"):
            await call(core, "cy")
        fake.release()
        assert await busy == [None, None]

        assert await call(core, "an") is None
        assert await call(core, "cy") is None  # In the place of bo, who has been idle longest.
        assert not core.pool.running(server, Caller(user="bo"))

        idle = core.pool.running(server, Caller(user="an"))
        idle.used -= core.config.limits.connection_idle_seconds
        core.pool.expire()
        await eventually(lambda: not idle.connection.alive)
        assert core.pool.running(server, Caller(user="cy"))
        assert await call(core, "an") is None


async def test_a_shared_process_is_kept_however_long_it_is_idle(project, other):
    await project.write(servers={"s": other.entry(per_user=False)}).aapprove()
    async with project.core() as core:
        assert await call(core, "an") is None
        shared = core.pool.running(core.servers["s"], Caller(user="an"))
        shared.used -= 10 * core.config.limits.connection_idle_seconds
        core.pool.expire()
        assert await call(core, "bo") is None
    assert len(other.pids) == 2  # The review's, and this one.


async def test_users_who_are_shown_the_same_listing_share_one_copy(project, fake):
    async with project.core() as core:
        server = core.servers["s"]
        assert [await call(core, user) for user in ("an", "bo")] == [None] * 2
        first, second = (it.digests for it in core.pool.connections.values())
        assert first is second
        assert first.keys() == server.approved.keys()
