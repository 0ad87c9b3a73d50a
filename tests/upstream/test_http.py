import asyncio
import time

import pytest

from lockgate.auth.credentials import Credentials
from lockgate.config.limits import Limits
from lockgate.config.schema import PROFILES
from lockgate.protocol.errors import RpcError, ServerError
from lockgate.upstream.call import RequestOptions
from tests.support.processes import eventually
from tests.upstream.peers import Heard, call, text


def on_call(act):
    return lambda http: http.message.get("method") == "tools/call" and act(http)


def gets(fake):
    return [request for request in fake.requests if request.verb == "GET"]


async def test_modern_requests_mirror_their_body(start, connect):
    fake = start("modern http")
    connection = await connect(fake.server | {"headers": {"X-Key": "k", "accept": "text/html"}})
    await call(connection, "é", RequestOptions(headers={"Mcp-Param-Region": "eu"}))
    expected = {
        "accept": "application/json, text/event-stream",
        "mcp-protocol-version": "2026-07-28",
        "mcp-method": "tools/call",
        "mcp-name": "=?base64?w6k=?=",
        "mcp-param-region": "eu",
        "x-key": "k",
    }
    assert expected.items() <= fake.requests[-1].headers.items()


async def test_a_session_is_carried_and_deleted(start, connect):
    fake = start("legacy http")
    connection = await connect(fake.server)
    await call(connection, "echo")
    await connection.close()
    _, opening, *rest = fake.requests
    assert not {"mcp-session-id", "mcp-protocol-version"} & opening.headers.keys()
    assert [request.verb for request in rest] == ["POST", "GET", "POST", "DELETE"]
    assert len({request.headers["mcp-session-id"] for request in rest}) == 1


async def test_streamed_answers_leave_their_socket_for_the_next_call(start, connect):
    fake, sockets = start("modern http", stream=True), set()
    fake.intercept = lambda http: sockets.add(http.client_address)
    connection = await connect(fake.server)
    for _ in range(30):
        await call(connection, "echo")
    assert len(sockets) < 15


@pytest.mark.parametrize("status", [404, 400])
async def test_session_expiry_rejects_every_waiting_call_as_never_run(start, connect, status):
    fake, heard = start("legacy http"), Heard()
    connection = await connect(fake.server, listener=heard)
    error = {"code": -32000, "message": "Bad Request: No valid session ID provided"}
    fake.intercept = lambda http: http.reply(status, {"jsonrpc": "2.0", "id": None, "error": error})
    calls = (call(connection, "write") for _ in range(10))
    failures = await asyncio.gather(*calls, return_exceptions=True)
    assert {(each.code, each.may_have_run, each.interrupted) for each in failures} == {
        ("session_expired", False, True)
    }
    assert (connection.alive, heard.deaths) == (False, 1)


@pytest.mark.parametrize("kind", ["legacy http", "modern http"])
async def test_a_tools_own_error_about_a_session_is_no_expiry(start, connect, kind):
    fake, error = start(kind), {"code": -32000, "message": "No such browser session"}
    connection = await connect(fake.server)
    fake.intercept = on_call(
        lambda http: http.reply(400, {"jsonrpc": "2.0", "id": http.message["id"], "error": error})
    )
    with pytest.raises(RpcError, match="browser session"):
        await call(connection, "write")
    assert connection.alive


async def test_a_modern_server_replaced_by_a_legacy_one_ends_the_connection(start, connect):
    fake = start("modern http")
    connection = await connect(fake.server)
    fake.update(era="legacy")
    with pytest.raises(ServerError) as failure:
        await call(connection, "write")
    assert (failure.value.may_have_run, connection.alive) == (False, False)


async def test_307(start, connect):
    fake = start("legacy http")
    fake.intercept = lambda http: (
        http.path == "/mcp" and http.reply(307, b"", {"Location": "/mcp/"})
    )
    assert text(await call(await connect(fake.server), "write")) == "written"
    assert fake.requests[0].path == "/mcp"
    fake.intercept = lambda http: http.reply(307, b"", {"Location": "/v2/mcp"})
    with pytest.raises(ServerError, match="redirect_refused") as failure:
        await connect(fake.server)
    assert fake.server["url"].replace("/mcp", "/v2/mcp") in failure.value.remedy


@pytest.mark.parametrize("ignored", [False, True], ids=["reset", "ignored"])
async def test_keep_alive_race(start, connect, ignored):
    fake, used = start("modern http"), set()

    def answer_once(http):
        if http.client_address not in used:
            return used.add(http.client_address)
        if ignored:
            http.rfile.read()
        return http.hang_up()

    fake.intercept = answer_once
    if ignored:  # Nothing tells this from a slow server, so only expiring the socket helps.
        connect.net.configure(PROFILES["local"], Limits(idle_socket_seconds=0.01))
    connection = await connect(fake.server)
    await eventually(lambda: not (ignored and fake._listener.sockets))
    assert (await connection.list_all("tools/list")).items
    assert len(fake.received("tools/list")) == (1 if ignored else 2)
    assert connection.alive


async def test_a_batch_answers_a_post(start, connect):
    fake = start("legacy http", version="2025-03-26")
    fake.intercept = on_call(
        lambda http: http.reply(200, [{"jsonrpc": "2.0", "id": http.message["id"], "result": {}}])
    )
    assert await call(await connect(fake.server), "write") == {"resultType": "complete"}


async def test_get_refused(start, connect):
    fake, connections = start("legacy http"), []
    for status in (405, 404, 400, 406, 200):
        fake.update(get_status=status)
        connections.append(await connect(fake.server, listener=Heard()))
    await asyncio.sleep(0.6)  # Past the first two pauses of a reconnect loop.
    assert len(gets(fake)) == 5
    for connection in connections:
        assert text(await call(connection, "echo", text="fine")) == "fine"


@pytest.mark.parametrize("kind", ["legacy http", "modern http"])
async def test_a_change_stream_that_keeps_closing_is_reopened_ever_slower(start, connect, kind):
    fake, heard, times = start(kind), Heard(), []

    def open_and_close(http):
        if http.verb == "GET" or http.message.get("method") == "subscriptions/listen":
            times.append(time.monotonic())
            ack = {"jsonrpc": "2.0", "method": "notifications/subscriptions/acknowledged"}
            return http.open_stream() and http.event(ack, id=len(times))
        return False

    fake.intercept = open_and_close
    connection = await connect(fake.server, listener=heard)
    await eventually(lambda: len(times) == 4)
    assert times[3] - times[2] > 0.7
    assert ("tools/list_changed", {}) in heard
    assert connection.alive
    if kind == "legacy http":
        assert [r.headers.get("last-event-id") for r in gets(fake)[:3]] == [None, "1", "2"]


async def test_a_restart_seen_on_the_get_stream_is_confirmed_by_a_post(start, connect):
    fake, heard = start("legacy http"), Heard()
    await connect(fake.server, listener=heard)
    fake.forget_sessions()
    await eventually(lambda: heard.deaths)
    assert fake.received("ping")


@pytest.mark.parametrize("kind", ["legacy http", "modern http"])
@pytest.mark.parametrize("body", [b":\n\n", b"upstream connect error\n"])
async def test_stream_ends_early(start, connect, kind, body):
    fake = start(kind)
    fake.intercept = on_call(lambda http: http.open_stream() and http.write(body))
    connection = await connect(fake.server, capabilities={})
    with pytest.raises(ServerError) as failure:
        await call(connection, "write")
    error = failure.value
    assert (error.code, error.may_have_run, error.interrupted) == ("disconnected", True, True)
    assert (len(fake.calls()), gets(fake), connection.alive) == (1, [], True)


@pytest.mark.parametrize("abruptly", [False, True])
async def test_stream_ends_early_and_is_resumed(start, connect, abruptly):
    fake, times = start("legacy http"), []

    def poll(http):
        position = http.headers.get("last-event-id")
        if http.message.get("method") != "tools/call" and not position:
            return False
        times.append(time.monotonic())
        http.open_stream()
        if position == "b":
            [sent] = fake.received("tools/call")
            return http.event({"jsonrpc": "2.0", "id": sent["id"], "result": {"resumed": True}})
        http.write(b"id: b\n\n" if position else b"id: a\nretry: 300\ndata:\n\n")
        return http.hang_up() if abruptly else True

    fake.intercept = poll
    assert (await call(await connect(fake.server), "write"))["resumed"]
    assert min(times[1] - times[0], times[2] - times[1]) > 0.29


@pytest.mark.parametrize(
    ("kind", "status", "tries"), [("legacy", 404, 1), ("legacy", 503, 3), ("modern", 200, 0)]
)
async def test_a_stream_that_cannot_be_resumed_may_have_run(start, connect, kind, status, tries):
    fake = start(f"{kind} http")
    connection = await connect(fake.server, capabilities={})
    fake.intercept = lambda http: (
        http.open_stream() and http.event(None, id="a") if http.message else http.reply(status)
    )
    with pytest.raises(ServerError) as failure:
        await call(connection, "write")
    assert (failure.value.may_have_run, len(gets(fake))) == (True, tries)


@pytest.mark.parametrize(("status", "may_have_run"), [(413, False), (500, True), (502, True)])
async def test_an_http_error_says_whether_the_call_may_have_run(
    start, connect, status, may_have_run
):
    fake = start("modern http")
    fake.intercept = on_call(lambda http: http.reply(status, b"Oh\nno"))
    with pytest.raises(ServerError, match=f"HTTP {status}: Oh<U\\+000A>no") as failure:
        await call(await connect(fake.server), "write")
    assert failure.value.may_have_run == may_have_run


async def test_huge_results_as_plain_json(start, connect):
    connection = await connect(start("modern http").server, {"message_bytes": 10_000})
    with pytest.raises(ServerError, match=r"of 20\d\d\d bytes, and the limit is 10000"):
        await call(connection, "big", bytes=20_000)
    assert text(await call(connection, "echo", text="fine")) == "fine"


class Renewing(Credentials):
    token = 0

    async def headers(self):
        return {"Authorization": f"Bearer {self.token}"}

    async def challenged(self, status, www_authenticate, sent):
        assert (status, www_authenticate, sent) == (401, "Bearer", await self.headers())
        self.token += 1


@pytest.mark.parametrize("kind", ["legacy http", "legacy sse", "modern http"])
async def test_credentials_get_one_chance_to_mend_a_401(start, connect, kind):
    fake, credentials = start(kind, require={"Authorization": "Bearer 1"}), Renewing()
    connection = await connect(fake.server, credentials=credentials)
    fake.update(require={"Authorization": "Bearer 2"})
    await call(connection, "write")
    fake.update(require={"Authorization": "never"})
    with pytest.raises(ServerError, match="401") as failure:
        await call(connection, "write")
    assert (credentials.token, len(fake.calls()), failure.value.may_have_run) == (3, 1, False)


async def test_legacy_sse_prefix(start, connect):
    fake = start("legacy sse", post_path="/api/messages")
    origin = fake.server["url"].removesuffix("/sse")
    entry = {"url": f"{origin}/api/sse"}
    with pytest.raises(ServerError, match=f"{origin}/api/sse .* {origin}/messages") as failure:
        await connect(entry)
    assert "sse_post_url" in failure.value.remedy
    connection = await connect(entry | {"sse_post_url": f"{origin}/api/messages"})
    assert text(await call(connection, "echo", text="found")) == "found"


@pytest.mark.parametrize("elsewhere", ["http://localhost:PORT/messages", "http://[/messages"])
async def test_an_sse_endpoint_on_another_origin_is_sent_nothing(start, connect, elsewhere):
    fake = start("legacy sse")
    port = fake.server["url"].split(":")[2].removesuffix("/sse")
    fake.update(endpoint=elsewhere.replace("PORT", port))
    with pytest.raises(ServerError, match="not on the same origin"):
        await connect(fake.server | {"transport": "sse"})
    assert [request.verb for request in fake.requests] == ["GET"]


async def test_a_url_that_is_no_server_reports_both_transports(start, connect):
    fake = start("legacy http")
    fake.intercept = lambda http: http.reply(404, b"Not Found")
    with pytest.raises(ServerError, match=r"HTTP 404: Not Found\. As HTTP\+SSE: .*404"):
        await connect(fake.server)
    with pytest.raises(ServerError):
        await connect(fake.server | {"transport": "http"})
    assert len(gets(fake)) == 1
