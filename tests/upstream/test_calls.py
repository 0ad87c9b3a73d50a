"""What holds over every transport, in both eras."""

import asyncio
import copy

import pytest

from lockgate.protocol import versions
from lockgate.protocol.errors import RpcError, ServerError
from lockgate.upstream.call import RequestOptions
from tests.support.fakes import tool
from tests.support.processes import eventually
from tests.upstream.peers import ASKABLE, Heard, call, text


async def test_any_server_looks_modern(fake, connect):
    connection = await connect(fake.server)
    era, transport = fake.kind.split()
    handshake = connection.handshake
    assert (handshake.legacy, handshake.transport) == (era == "legacy", transport)
    assert handshake.server_info["name"] == "fake"
    assert not handshake.tentative

    meta = {"mine": 1, versions.VERSION_KEY: "1999", versions.LOG_LEVEL_KEY: "debug"}
    params = {"name": "echo", "arguments": {"n": 2**63 - 1}, "novel": [None], "_meta": meta}
    before = copy.deepcopy(params)
    result = await connection.request("tools/call", params, RequestOptions(capabilities=ASKABLE))
    assert (result["resultType"], result["structuredContent"]) == ("complete", {"n": 2**63 - 1})
    assert params == before
    [sent] = fake.calls()
    assert sent["novel"] == [None]
    if era == "legacy":
        assert sent["_meta"] == {"mine": 1}
    else:
        assert sent["_meta"].pop(versions.CLIENT_INFO_KEY)["name"] == "lockgate"
        ours = {versions.VERSION_KEY: versions.MODERN, versions.CAPABILITIES_KEY: ASKABLE}
        assert sent["_meta"] == {"mine": 1, **ours}

    with pytest.raises(RpcError) as missing:
        await connection.request("resources/read", {"uri": "fake://absent"})
    assert (missing.value.code, missing.value.data) == (-32602, {"uri": "fake://absent"})
    assert not connection.busy


async def test_half_an_emoji(fake, connect):
    assert text(await call(await connect(fake.server), "echo", text="cut \ud83d")) == "cut \ud83d"


async def test_huge_results(fake, connect):
    fake.update(tools=[tool(f"t{n}", description="x" * 2000) for n in range(1000)], stream=True)
    connection = await connect(fake.server)
    assert len((await connection.list_all("tools/list")).items) == 1000
    with pytest.raises(ServerError, match=r"\d{8} bytes, and the limit is 33554432") as failure:
        await call(connection, "big", bytes=40_000_000)
    assert (failure.value.code, failure.value.interrupted) == ("message_too_large", False)
    assert text(await call(connection, "echo", text="still here")) == "still here"


async def test_a_method_outside_the_capabilities_is_not_sent(fake, connect):
    fake.update(capabilities={"tools": {}})
    connection = await connect(fake.server)
    for method in ("prompts/get", "resources/read", "completion/complete", "tasks/get"):
        with pytest.raises(RpcError) as refusal:
            await connection.request(method, {})
        assert refusal.value.code == -32601
    assert (await connection.list_all("prompts/list")).items == []
    await call(connection, "echo")  # By its answer, all that was sent before has been recorded.
    families = {message["method"].partition("/")[0] for message in fake.received()}
    assert families <= {"server", "initialize", "notifications", "tools"}


async def test_listing_joins_pages_and_their_hints(fake, connect):
    unknown = {"error": {"code": -32601, "message": "No"}}
    fake.update(page_size=4, ttl_ms=7000, cache_scope="public")
    fake.update(replies={"resources/templates/list": unknown})
    connection = await connect(fake.server)
    listing = await connection.list_all("tools/list")
    assert listing.items == fake.settings["tools"]
    assert (listing.ttl_ms, listing.public) == (
        (None, False) if connection.handshake.legacy else (7000, True)
    )
    assert (await connection.list_all("resources/templates/list")).items == []


@pytest.mark.parametrize(
    ("page", "code"),
    [
        ({"tools": "none"}, "bad_response"),
        ({"tools": [{}] * 6}, "listing_too_long"),
    ],
)
async def test_a_broken_listing_fails(start, connect, page, code):
    fake = start("modern stdio", replies={"tools/list": {"result": page}})
    connection = await connect(fake.server, {"tools_per_server": 5})
    with pytest.raises(ServerError) as failure:
        await connection.list_all("tools/list")
    assert failure.value.code == code


async def test_progress_returns_under_each_callers_own_token(fake, connect):
    connection, first, second = await connect(fake.server), Heard(), Heard()
    await asyncio.gather(
        call(
            connection,
            "progress",
            RequestOptions(notify=first.notified),
            {"progressToken": 1},
            steps=2,
        ),
        call(connection, "progress", RequestOptions(notify=second.notified), {"progressToken": 1}),
    )
    assert [params for _, params in first] == [
        {"progressToken": 1, "progress": step, "total": 2} for step in (1, 2)
    ]
    assert [params["total"] for _, params in second] == [3, 3, 3]
    assert len({params["_meta"]["progressToken"] for params in fake.calls()}) == 2


async def test_progress_resets_the_idle_timer_but_not_the_deadline(start, connect):
    connection = await connect(start("modern stdio").server, {"call_idle_seconds": 1})
    slow = {"steps": 10_000, "seconds": 0.02}
    silent, reporting = await asyncio.gather(
        call(connection, "progress", **slow),
        call(connection, "progress", RequestOptions(seconds=1.5), {"progressToken": "p"}, **slow),
        return_exceptions=True,
    )
    assert "no progress on tools/call for 1 s" in silent.message
    assert "did not answer tools/call within 1.5 s" in reporting.message
    assert "its `timeout`" in reporting.remedy and "call_idle_seconds" in silent.remedy


async def test_logs_reach_their_caller_at_its_level(fake, connect):
    connection, heard = await connect(fake.server), Heard()
    levels = ["debug", "warning", "error"]
    await call(connection, "log", RequestOptions(notify=heard.notified), levels=levels)
    assert heard == []
    exchange = RequestOptions(notify=heard.notified, log_level="warning")
    for _ in range(2):
        await call(connection, "log", exchange, levels=levels)
    assert [params["data"] for _, params in heard] == ["warning", "error"] * 2
    assert len(fake.received("logging/setLevel")) == connection.handshake.legacy


async def test_logs_on_a_shared_stream_are_dropped_between_two_callers(start, connect):
    fake, heard = start("modern stdio"), Heard()
    connection = await connect(fake.server)
    an, bo = (RequestOptions(caller=who, notify=heard.notified, log_level="debug") for who in "ab")
    blocked = asyncio.create_task(call(connection, "block", an))
    await eventually(fake.calls)
    await call(connection, "log", bo)
    fake.release()
    await blocked
    assert heard == []


@pytest.mark.parametrize("capabilities", [{}, ASKABLE], ids=["plain", "askable"])
async def test_cancelling_reaches_the_server_and_frees_the_slot(fake, connect, capabilities):
    connection = await connect(fake.server, listener=Heard())
    blocked = asyncio.create_task(
        call(connection, "block", RequestOptions(capabilities=capabilities))
    )
    await eventually(fake.calls)
    assert connection.busy

    blocked.cancel()
    await asyncio.wait([blocked])
    assert blocked.cancelled() and not connection.busy
    assert await eventually(fake.cancelled) == [fake.received("tools/call")[0]["id"]]
    assert text(await call(connection, "echo", text="free")) == "free"
    if fake.kind == "modern http":
        assert not fake.received("notifications/cancelled")
    else:
        await eventually(lambda: fake.received("notifications/cancelled"))


async def test_a_timeout_cancels_too(fake, connect):
    connection = await connect(fake.server)
    with pytest.raises(ServerError) as failure:
        await call(connection, "block", RequestOptions(seconds=0.3))
    error = failure.value
    assert (error.code, error.stage, error.may_have_run) == ("timeout", "call", True)
    assert asyncio.current_task().cancelling() == 0
    await eventually(fake.cancelled)
    assert connection.alive


async def test_each_call_keeps_its_own_deadline(fake, connect):
    connection = await connect(fake.server)
    await call(
        connection, "echo", RequestOptions(seconds=1)
    )  # Its deadline passes with nothing to end.
    patient, later, sooner = (
        asyncio.create_task(call(connection, "block", RequestOptions(seconds=seconds)))
        for seconds in (3600, 1.5, 0.2)
    )
    for task, seconds in ((sooner, 0.2), (later, 1.5)):
        with pytest.raises(ServerError, match=f"within {seconds} s"):
            await task
    fake.release()
    assert (await patient)["resultType"] == "complete"


async def test_a_call_that_dies_is_not_resent(fake, connect):
    connection = await connect(fake.server)
    with pytest.raises(ServerError) as failure:
        await call(connection, "crash")
    assert (failure.value.may_have_run, failure.value.interrupted) == (True, True)
    assert len(fake.calls("crash")) == 1
    assert connection.alive == fake.kind.endswith("http")


async def test_changes_and_watched_resources_are_heard(fake, connect):
    heard = Heard()
    connection = await connect(fake.server, listener=heard)
    fake.add_tool(tool("new"))
    assert await eventually(lambda: heard) == [("tools/list_changed", {})]

    await connection.watch(frozenset({"fake://a", "fake://b"}))
    await connection.watch(frozenset({"fake://b"}))
    if fake.kind == "modern stdio":
        await eventually(lambda: fake.received("notifications/cancelled"))
    for uri in ("fake://c", "fake://b"):
        fake.send("notifications/resources/updated", {"uri": uri})
    await eventually(lambda: len(heard) > 1)
    assert heard[1] == ("resources/updated", {"uri": "fake://b"})
    assert not connection.busy


async def test_closing_fails_calls_and_leaves_no_task(fake, connect):
    before, heard = asyncio.all_tasks(), Heard()
    connection = await connect(fake.server, listener=heard)
    blocked = asyncio.create_task(call(connection, "block"))
    await eventually(fake.calls)
    await connection.close()
    with pytest.raises(ServerError, match="was closed"):
        await blocked
    with pytest.raises(ServerError) as late:
        await call(connection, "echo")
    assert (late.value.may_have_run, late.value.interrupted) == (False, True)
    assert (connection.alive, heard.deaths) == (False, 0)
    await eventually(lambda: asyncio.all_tasks() == before)
