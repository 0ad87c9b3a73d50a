"""Large requests and results get every check, wait for room, and hold up nobody."""

import asyncio
import gc
import hashlib
import json

import pytest
from msgspec import Raw

from lockgate.auth.credentials import OwnTokens
from lockgate.config.limits import Limits
from lockgate.gateway.reply import Reply
from lockgate.host.calls.results import Results
from lockgate.host.turns import Turns
from lockgate.protocol import wire
from lockgate.protocol.errors import RpcError
from lockgate.upstream.call import Call
from tests.support.clients import ERAS
from tests.support.fakes import Fake, tool
from tests.support.processes import eventually

SECRET = "q8Zr4Lm2Xv7Tb1Nc9Kd3Wf6Hs0Jy5PgA"
LONG = "Some wörds.\n" * 30_000
TRANSPORTS = ["stdio", "json", "stream", "sse"]


@pytest.fixture
def serve(start, stack, tmp_path):
    async def serve(transport, entry=(), settings=(), **tables):
        era = "legacy" if transport == "sse" else "modern"
        fake = Fake(tmp_path / "fake", era, stream=transport == "stream", **dict(settings))
        if transport == "stdio":
            declared = fake.entry(env={"API_KEY": SECRET})
        else:
            url = stack.enter_context(fake.serve("sse") if transport == "sse" else fake.serve())
            declared = {"url": url, "headers": {"X-API-Key": SECRET}}
        declared |= {"prefix": "", "policy": "allow", **dict(entry)}
        return await start(servers={"fake": declared}, **tables), fake

    return serve


async def logged(project, served):
    await served.core.audit.flush()
    records = map(json.loads, (await project.acli("log", "--json")).ok().out.splitlines())
    return [it for it in records if it["method"] == "tools/call"]


async def test_a_large_result_that_comes_alone_is_no_event(serve, connect):
    """The official Python client refuses an event of over 1 MiB, but not so much JSON."""
    served, _ = await serve("json")
    client, text = await connect(served, "legacy"), "x" * 600_000  # It comes back twice.
    call = client.message("tools/call", {"name": "echo", "arguments": {"text": text}})
    async with client.post(call) as response:
        assert response.content_type == "application/json"
        assert (await response.json())["result"]["content"] == [{"type": "text", "text": text}]


@pytest.mark.parametrize(("transport", "era"), [*zip(TRANSPORTS, [*ERAS] * 2, strict=True)])
async def test_a_large_result_is_not_decoded_but_masked_and_logged(
    project, serve, connect, monkeypatch, transport, era
):
    seen, cleaned = [], Results.cleaned
    monkeypatch.setattr(Results, "cleaned", lambda self, it: seen.append(it) or cleaned(self, it))
    served, _ = await serve(transport)
    text, mask = f"{SECRET} {LONG} {SECRET}", served.core.runtime.masker.result_mask
    result = await (await connect(served, era)).call("echo", {"text": text})
    assert result["content"] == [{"type": "text", "text": text.replace(SECRET, mask)}]
    assert result["structuredContent"] == {"text": text.replace(SECRET, mask)}
    assert type(seen[0]["structuredContent"]) is type(seen[0]["content"][0]["text"]) is Raw
    [record] = await logged(project, served)
    assert record["result"].startswith(f"{mask} {LONG[:1000]}")
    whole = text.replace(SECRET, "[masked]").encode()
    note = f" [cut from {len(whole)} bytes, SHA-256 {hashlib.sha256(whole).hexdigest()}]"
    assert record["arguments"]["text"].endswith(note)
    assert served.core.runtime.flight.total == 0


async def test_a_large_request_and_result_meet_their_schemas_and_the_mask_check(serve, connect):
    counts = {"type": "object", "properties": {"n": {"type": "integer"}}}
    tools = [tool("echo", inputSchema=counts, outputSchema=counts | {"required": ["n"]})]
    served, _ = await serve("json", {"strict_input": True, "strict_output": True}, {"tools": tools})
    client, mask = await connect(served), served.core.runtime.masker.result_mask
    for arguments, code in [
        ({"n": "one"}, "invalid_arguments"),
        ({"more": mask}, "mask_in_arguments"),
        ({}, "invalid_output"),
    ]:
        result = await client.call("echo", {"text": LONG, **arguments})
        assert result["_meta"]["lockgate/error"]["code"] == code
    assert (await client.call("echo", {"text": LONG, "n": 1}))["structuredContent"]["n"] == 1


async def test_a_caller_that_takes_only_text_gets_a_large_result_as_text(serve, connect):
    served, _ = await serve("json", agents={"plain": {"servers": ["fake"], "results": "text"}})
    client = await connect(served, agent="plain")
    assert (await client.text("echo", {"text": LONG})).startswith(LONG[:50_000])
    only_structured = {"content": [], "structuredContent": {"text": LONG}}
    text = await client.text("reply", {"result": only_structured})
    assert text.startswith('{"text":"Some wörds.\\n') and text.endswith("the limit is 65536.]")


async def test_a_large_answer_with_two_ids_reaches_nobody(serve, connect):
    served, fake = await serve("json")

    def intercept(http):
        if (http.message or {}).get("method") == "tools/call":
            result = json.dumps({"content": [{"type": "text", "text": LONG}]})
            body = f'{{"jsonrpc":"2.0","id":{http.message["id"]},"result":{result},"id":999}}'
            http.reply(200, body.encode(), {"Content-Type": "application/json"})
            return True
        return False

    fake.intercept = intercept
    result = await (await connect(served)).call("echo")
    assert result["_meta"]["lockgate/error"]["code"] == "bad_response"


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_more_results_than_there_is_room_for_wait_and_all_arrive(serve, connect, transport):
    served, _ = await serve(transport, limits={"bytes_in_flight": 1_000_000})
    client = await connect(served)
    texts = await asyncio.gather(*(client.text("big", {"bytes": 900_000}) for _ in range(12)))
    assert {len(it) for it in texts} == {900_000}


@pytest.mark.parametrize("member", ["structuredContent", "_meta", "unknown"])
async def test_a_result_that_must_be_decoded_counts_as_decoded(serve, connect, monkeypatch, member):
    served, fake = await serve("json")
    held, cleaned, flight = [], Results.cleaned, served.core.runtime.flight
    monkeypatch.setattr(Results, "cleaned", lambda *it: held.append(flight.total) or cleaned(*it))

    def intercept(http):
        if calls := (http.message or {}).get("method") == "tools/call":
            result = {"content": [], member: {"rows": [{}] * 100_000}}
            body = json.dumps({"jsonrpc": "2.0", "id": http.message["id"], "result": result})
            http.reply(200, body.encode(), {"Content-Type": "application/json"})
        return calls

    fake.intercept = intercept
    assert len((await (await connect(served)).call("echo"))[member]["rows"]) == 100_000
    assert (held[0] > 3_000_000) == (member != "structuredContent")


async def test_a_large_result_is_freed_without_the_cycle_collector(serve, connect):
    served, _ = await serve("json")
    client = await connect(served)
    gc.collect()
    gc.disable()
    try:
        await client.text("big", {"bytes": 900_000})
        await eventually(lambda: served.core.runtime.flight.total == 0)
        assert not [it for it in gc.get_objects() if type(it) is Call and it.method == "tools/call"]
    finally:
        gc.enable()


async def test_a_request_waits_for_room_and_is_then_refused(start, connect, peer):
    served = await start(limits={"bytes_in_flight": 100_000, "bytes_wait_seconds": 0.3})
    client = await connect(served)
    held = asyncio.create_task(client.call("hold", {"key": LONG}))
    await eventually(lambda: peer.held)
    with pytest.raises(RpcError, match="100000 bytes in flight") as refused:
        await client.call("echo", {"text": LONG})
    assert (refused.value.status, refused.value.headers["Retry-After"]) == (503, "1")
    await client.text("echo")
    assert len(peer.calls) == 2
    peer.release(LONG)
    await held
    await client.text("echo", {"text": LONG})


@pytest.mark.parametrize("transport", ["stdio", "json"])
async def test_a_result_that_is_not_read_keeps_its_room(serve, connect, transport):
    limits = {"bytes_in_flight": 1_000_000, "bytes_wait_seconds": 0.3}
    served, _ = await serve(transport, limits=limits)
    slow, other = await connect(served), await connect(served)
    call = slow.message("tools/call", {"name": "big", "arguments": {"bytes": 20_000_000}})
    async with slow.post(call):
        refused = await other.call("big", {"bytes": 900_000})
        assert refused["_meta"]["lockgate/error"]["code"] == "no_room_for_result"
        await other.text("echo", {"text": "small"})
    await eventually(lambda: served.core.runtime.flight.total == 0)
    assert len(await other.text("big", {"bytes": 900_000})) == 900_000


@pytest.mark.parametrize("transport", ["stdio", "sse"])
async def test_a_user_who_does_not_read_stops_no_other_user_of_that_server(
    serve, connect, monkeypatch, transport
):
    monkeypatch.setattr("lockgate.net.flight._IN_THE_WAY_SECONDS", 0)
    monkeypatch.setattr("lockgate.net.flight._LOOK_SECONDS", 0.02)
    limits = {"bytes_in_flight": 10**6, "bytes_wait_seconds": 600, "stall_seconds": 600}
    served, _ = await serve(transport, {"per_user": False}, limits=limits)
    _, key = await served.app.identifier.keys.create(user="other")
    slow, other = await connect(served), await connect(served, headers={"X-API-Key": key})
    flight = served.core.runtime.flight
    call = slow.message("tools/call", {"name": "big", "arguments": {"bytes": 20_000_000}})
    async with slow.post(call):
        behind = asyncio.create_task(slow.call("big", {"bytes": 900_000}))
        await eventually(lambda: flight._waiters)
        assert len(await other.text("big", {"bytes": 900_000})) == 900_000
        assert (await behind)["_meta"]["lockgate/error"]["code"] == "no_room_for_result"
    await eventually(lambda: flight.total == 0)


async def test_large_messages_pass_over_stdio_within_a_small_bound(project, tmp_path):
    servers = {"fake": Fake(tmp_path / "fake").entry(prefix="")}
    await project.write(servers=servers, limits={"bytes_in_flight": 500_000}).aapprove()
    async with project.stdio() as client:
        texts = await asyncio.gather(*(client.text("echo", {"text": LONG}) for _ in range(5)))
    assert texts == [LONG] * 5


async def test_a_request_of_too_many_objects_is_refused_and_text_does_not_count(
    project, serve, connect
):
    served, _ = await serve("stdio", limits={"request_objects": 30_000})
    text = '[{"\\"}],' * 30_000
    async with project.stdio() as on_stdio:
        for client in (await connect(served), on_stdio):
            assert await client.text("echo", {"text": text, "more": [{}] * 29_900}) == text
            with pytest.raises(RpcError, match="30000 JSON objects and arrays"):
                await client.call("echo", {"text": text, "more": [[{}]] * 15_000})


async def test_others_get_turns_while_a_fast_client_reads_a_large_answer():
    events, answer = [], {"result": "x" * 2_000_000}

    async def send(message):
        if body := message.get("body"):
            events.append(len(body))
            asyncio.get_running_loop().call_soon(events.append, None)

    await Reply(None, send, Limits(), {}, wire.encode).finish(200, answer)
    assert sum(events[::2]) == len(wire.encode(answer))
    assert set(events[1::2]) == {None}


def test_a_users_own_token_is_masked_however_it_is_escaped():
    tokens = OwnTokens("[m]")
    tokens.using(token := "abc+defghijklmnop/qrs")
    escaped = token.replace("+", r"\u002B").encode()
    assert tokens.masked(b'{"a":"1 %b","b":1.50}' % escaped) == b'{"a":"1 [m]","b":1.50}'
    assert tokens.masked(b"C:\\x " + token.encode()) == b"C:\\x [m]"


async def test_requests_in_a_bunch_go_in_step_and_none_overtakes_them(monkeypatch):
    monkeypatch.setattr("lockgate.host.turns._BUNCH_SECONDS", 0)
    turns, taken = Turns(), []

    async def request(number):
        await (turns.take("one") or turns.step())
        await asyncio.sleep(0)  # By now the bunch has been noticed.
        for step in range(5):
            taken.append((step, number))
            await turns.step()

    bunch = asyncio.gather(*map(request, range(8)))
    while not taken:
        await asyncio.sleep(0)
    await asyncio.gather(bunch, request(8))
    assert [it for it in taken if it[1] < 8] == [(s, n) for s in range(5) for n in range(8)]
    assert [number for step, number in taken if step == 4] == list(range(9))

    turns.take("one")  # One that comes alone waits for no pass.
    assert list(turns.step()) == []


async def test_a_flood_keeps_its_order_and_lets_another_caller_in():
    turns, started = Turns(), []

    async def request(caller, number):
        if turn := turns.take(caller):
            await turn
        started.append((caller, number))

    flood = [asyncio.create_task(request("flood", number)) for number in range(500)]
    await asyncio.sleep(0)
    flood[100].cancel()
    await asyncio.create_task(request("other", 0))
    assert len(started) < 100
    await asyncio.gather(*flood, request("flood", 500), return_exceptions=True)
    assert [n for caller, n in started if caller == "flood"] == [*range(100), *range(101, 501)]
