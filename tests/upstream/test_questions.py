import asyncio

import pytest

from lockgate.protocol import versions
from lockgate.protocol.errors import RpcError, ServerError
from lockgate.upstream.call import RequestOptions
from tests.support.processes import eventually
from tests.upstream.peers import ASKABLE, answer, call, said, text

AN = RequestOptions(caller="an", capabilities=ASKABLE)
BO = RequestOptions(caller="bo", capabilities=ASKABLE)
YES = {"action": "accept", "content": {"name": "An"}}


async def test_question_across_eras(legacy, connect):
    connection = await connect(legacy.server)
    for message in ("First?", "Second?"):
        asked = await call(connection, "elicit", AN, message=message)
        [question] = asked["inputRequests"].values()
        assert asked["resultType"] == "input_required"
        assert (question["method"], question["params"]["message"]) == (
            "elicitation/create",
            message,
        )
        assert connection.busy
        assert said(await answer(connection, "elicit", asked, YES, AN)) == YES
    assert len(legacy.calls()) == 2
    assert not connection.busy


async def test_a_state_works_once_and_only_for_its_caller(start, connect):
    fake = start("legacy stdio")
    connection = await connect(fake.server)
    asked = await call(connection, "elicit", AN)
    with pytest.raises(ServerError, match="question_expired"):
        await answer(connection, "elicit", asked, YES, BO)
    again = await answer(connection, "elicit", asked, "not an answer", AN)
    assert again["inputRequests"] == asked["inputRequests"]
    with pytest.raises(ServerError, match="question_expired"):
        await answer(connection, "elicit", asked, YES, AN)
    assert said(await answer(connection, "elicit", again, YES, AN)) == YES
    assert len(fake.calls()) == 1


async def test_a_question_between_two_callers_is_never_guessed(legacy, connect):
    connection = await connect(legacy.server)
    blocked = asyncio.create_task(call(connection, "block", BO))
    await eventually(legacy.calls)
    result = await call(connection, "elicit", AN)
    if legacy.kind == "legacy http":  # The question came on its own call's response.
        assert said(await answer(connection, "elicit", result, YES, AN)) == YES
    else:
        assert said(result) == {"action": "decline"}
    legacy.release()
    assert text(await blocked) == "released"


async def test_a_cancelled_call_of_another_caller_may_still_be_the_one_asking(start, connect):
    fake = start("legacy stdio")
    connection = await connect(fake.server, {"stop_seconds": 60})
    with pytest.raises(ServerError, match="timeout"):
        await call(connection, "block", RequestOptions(caller="bo", seconds=0.01))
    assert said(await call(connection, "elicit", AN)) == {"action": "decline"}


async def test_one_callers_concurrent_calls_each_get_their_own_answer(legacy, connect):
    connection = await connect(legacy.server)

    async def converse(name):
        result = await call(connection, "elicit", AN, message=name)
        while result["resultType"] == "input_required":
            responses = {
                key: {"action": "accept", "content": {"name": question["params"]["message"]}}
                for key, question in result["inputRequests"].items()
            }
            params = {"requestState": result["requestState"], "inputResponses": responses}
            result = await connection.request("tools/call", params, AN)
        return said(result)["content"]["name"]

    names = [f"user {n}" for n in range(8)]
    assert await asyncio.gather(*map(converse, names)) == names


async def test_a_question_on_the_get_stream_parks_the_call(start, connect):
    fake, streams = start("legacy http"), []

    def ask_on_get(http):
        if http.verb == "GET":
            streams.append(http)
        elif http.message.get("method") == "tools/call":
            question = {"id": 7, "method": "elicitation/create", "params": {"message": "Who?"}}
            streams[0].event({"jsonrpc": "2.0", **question})

    fake.intercept = ask_on_get
    connection = await connect(fake.server)
    asked = await call(connection, "block", AN)
    fake.release()
    assert text(await answer(connection, "block", asked, YES, AN)) == "released"
    assert await eventually(fake.answers) == [{"jsonrpc": "2.0", "id": 7, "result": YES}]


async def test_what_the_caller_cannot_answer_is_declined(legacy, connect):
    connection = await connect(legacy.server)

    async def ask(method, **params):
        return said(await call(connection, "ask", AN, method=method, params=params))

    assert await ask("elicitation/create", mode="url") == {"action": "decline"}
    assert (await ask("sampling/createMessage"))["error"]["code"] == -32600
    assert (await ask("novel/method"))["error"]["code"] == -32601
    await ask("ping")
    assert legacy.answers()[-1]["result"] == {}


async def test_parked_time_is_not_counted(start, connect):
    connection = await connect(start("legacy stdio").server)
    exchange = RequestOptions(capabilities=ASKABLE, seconds=1)
    asked = await call(connection, "elicit", exchange)
    await asyncio.sleep(1.1)
    assert said(await answer(connection, "elicit", asked, YES, exchange)) == YES


async def test_an_unanswered_call_expires_and_is_cancelled(legacy, connect):
    connection = await connect(legacy.server, {"answer_seconds": 0.05})
    asked = await call(connection, "elicit", AN)
    await eventually(lambda: legacy.received("notifications/cancelled"))
    assert (await eventually(legacy.answers))[0]["result"] == {"action": "cancel"}
    assert not connection.busy
    with pytest.raises(ServerError, match="question_expired"):
        await answer(connection, "elicit", asked, YES, AN)


async def test_parked_calls_are_capped(start, connect):
    connection = await connect(start("legacy http").server, {"parked_calls": 1})
    assert (await call(connection, "elicit", AN))["resultType"] == "input_required"
    assert said(await call(connection, "elicit", AN)) == {"action": "decline"}


async def test_a_legacy_server_cannot_pose_as_parked(start, connect):
    connection = await connect(start("legacy stdio").server)
    result = await call(connection, "reply", result={"resultType": "input_required"})
    assert result["resultType"] == "complete"


async def test_only_a_call_a_prompt_or_a_read_may_ask(start, connect):
    asking = {"result": {"resultType": "input_required", "requestState": "s"}}
    connection = await connect(start("modern http", replies={"completion/complete": asking}).server)
    with pytest.raises(ServerError, match="completion/complete may not ask"):
        await connection.request("completion/complete", {})


async def test_roots_are_answered_from_the_entry(fake, connect, tmp_path):
    connection = await connect(fake.server | {"roots": ["my docs"]})
    expected = {"roots": [{"uri": f"{tmp_path.as_uri()}/my%20docs", "name": "my docs"}]}
    assert said(await call(connection, "ask", method="roots/list")) == expected
    if connection.handshake.legacy:
        declared = fake.received("initialize")[-1]["params"]["capabilities"]
    else:
        declared = fake.calls()[0]["_meta"][versions.CAPABILITIES_KEY]
    assert "roots" in declared


async def test_roots_asked_beside_a_question_never_reach_the_caller(start, connect, tmp_path):
    fake = start("modern stdio")
    connection = await connect(fake.server | {"roots": ["docs"]})
    requests = {"where": {"method": "roots/list"}, "who": {"method": "elicitation/create"}}
    mixed = {"resultType": "input_required", "inputRequests": requests, "requestState": "theirs"}
    asked = await call(connection, "reply", AN, result=mixed)
    assert list(asked["inputRequests"]) == ["who"]

    wider = {"roots": [{"uri": "file:///"}]}
    params = {"requestState": asked["requestState"], "inputResponses": {"who": YES, "x": wider}}
    await connection.request("tools/call", {"name": "echo", **params}, AN)
    sent = fake.calls()[-1]
    ours = {"roots": [{"uri": (tmp_path / "docs").as_uri(), "name": "docs"}]}
    assert sent["requestState"] == "theirs"
    assert sent["inputResponses"] == {"who": YES, "where": ours, "x": ours}


async def test_a_legacy_demand_to_visit_a_url_becomes_a_question(start, connect):
    visit = {"mode": "url", "url": "https://example.com/in", "message": "Go", "elicitationId": "1"}
    demand = {"code": -32042, "message": "Sign in first", "data": {"elicitations": [visit]}}
    fake = start("legacy stdio", does={"write": {"error": demand}})
    connection, able = (
        await connect(fake.server),
        RequestOptions(capabilities={"elicitation": {"url": {}}}),
    )
    with pytest.raises(RpcError) as unable:
        await call(connection, "write", AN)
    asked = await call(connection, "write", able)
    assert [question["params"] for question in asked["inputRequests"].values()] == [visit]
    with pytest.raises(RpcError) as declined:
        await answer(connection, "write", asked, {"action": "decline"}, able)
    assert unable.value.to_json() == declined.value.to_json() == demand

    fake.update(does={})
    assert text(await answer(connection, "write", asked, {"action": "accept"}, able)) == "written"
    assert fake.calls()[2:] == [{"name": "write"}]
