"""The whole protocol through each door, for each pairing of a client's era and a server's."""

import json
import sys

import pytest
import pytest_asyncio

from lockgate.protocol import versions
from lockgate.protocol.errors import RpcError
from tests.support import needs, processes
from tests.support.clients import ERAS
from tests.support.gateway import Project
from tests.support.processes import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")
each_server = pytest.mark.parametrize("server", ERAS, ids=lambda era: f"{era} server")

ANSWERS = {
    "form": {"action": "accept", "content": {"name": "An"}},
    "url": {"action": "accept"},
    "sample": {"role": "assistant", "content": {"type": "text", "text": "Hello"}, "model": "m"},
    "roots": {"roots": [{"uri": "file:///work"}]},
}
ABLE = {"elicitation": {"form": {}, "url": {}}, "sampling": {}, "roots": {}}


def answer(method, params):
    kinds = {"sampling/createMessage": "sample", "roots/list": "roots"}
    return ANSWERS[kinds.get(method) or params["mode"]]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    port = processes.free_port()
    entry = {"url": f"http://127.0.0.1:{port}/mcp", "may_ask": list(ABLE)}
    project = Project(tmp_path_factory.mktemp("eras")).write(
        servers={era: entry | {"era": era} for era in ERAS},
        agents={name: {"servers": ERAS} for name in ("one", "two")},
        limits={"page_size": 5},
    )
    command = [sys.executable, "-m", "tests.gateway.sdk_server", port]
    with processes.listening(command, port, cwd=needs.ROOT):
        yield project.approve()


@pytest.fixture(scope="module")
def served(project):
    with project.serve() as served:
        yield served


@pytest_asyncio.fixture(
    scope="module",
    loop_scope="module",
    params=[(door, era) for door in ("http", "stdio") for era in ERAS],
    ids=lambda param: "{} {} client".format(*param),
)
async def shared_client(request, project, served):
    door, era = request.param
    opener = served.client if door == "http" else project.stdio
    async with opener(era, capabilities=ABLE, answer=answer) as client:
        yield client


@pytest.fixture
def client(shared_client):
    shared_client.heard.clear()
    return shared_client


async def test_instructions_and_paged_lists(client):
    hello = client.hello or await client.request("server/discover")
    assert hello["instructions"].count("Count before you ask.") == 2
    assert len((await client.request("tools/list"))["tools"]) == 5
    tools = ["ask", "count", "hold", "region", "seen", "touch"]
    assert await client.names() == [f"{era}_{name}" for era in sorted(ERAS) for name in tools]
    resources = await client.list("resources/list", "resources")
    assert [it["uri"] for it in resources] == ["legacy://note", "modern://note"]


@each_server
async def test_questions_of_every_kind_in_mid_call(client, server):
    assert json.loads(await client.text(f"{server}_ask")) == ANSWERS
    if not client.modern:
        [url] = [it["params"] for it in client.heard if it.get("params", {}).get("mode") == "url"]
        assert url["elicitationId"]


@each_server
async def test_a_prompt_that_asks(client, server):
    wanted = {"name": f"{server}_greet", "arguments": {"who": "Binh"}}
    [turn] = (await client.request("prompts/get", wanted))["messages"]
    assert turn["content"]["text"] == "An greets Binh"


@each_server
async def test_progress_and_logs_at_the_level_asked_for(client, server):
    meta = {"progressToken": "mine"}
    if client.modern:
        await client.text(f"{server}_count")
        assert client.heard == []
        meta[versions.LOG_LEVEL_KEY] = "warning"
    else:
        await client.request("logging/setLevel", {"level": "warning"})
    assert json.loads(await client.text(f"{server}_count", meta=meta)) == server
    steps = [(it["progressToken"], it["progress"]) for it in client.of("progress")]
    assert steps == [("mine", 0), ("mine", 1), ("mine", 2)]
    assert [it["level"] for it in client.of("message")] == ["warning", "error"]


@each_server
async def test_cancellation_reaches_the_server(client, server):
    key = f"{id(client)} {client.version} {server}"

    async def seen(how):
        return key in json.loads(await client.text(f"{server}_seen"))[how]

    call = client.start(client.call(f"{server}_hold", {"key": key}, id=key))
    await eventually(lambda: seen("held"))
    if client.modern and hasattr(client, "http"):
        call.cancel()  # Closing the response is the signal.
    else:
        await client.notify("notifications/cancelled", {"requestId": key})
    await eventually(lambda: seen("cancelled"))


@each_server
async def test_subscriptions(client, server):
    uri = f"{server}://note"
    stream = await client.listen(uri)
    await client.text(f"{server}_touch", {"uri": f"{server}://notes/unwatched"})
    await client.text(f"{server}_touch", {"uri": uri})
    [update] = await eventually(lambda: client.of("resources/updated"))
    assert update["uri"] == uri
    if client.modern:
        assert client.heard[0]["method"] == "notifications/subscriptions/acknowledged"
        [id] = {it["params"]["_meta"][versions.SUBSCRIPTION_KEY] for it in client.heard}
        await client.notify("notifications/cancelled", {"requestId": id})
    else:
        assert versions.SUBSCRIPTION_KEY not in update.get("_meta", {})
        await client.request("resources/unsubscribe", {"uri": uri})
    if stream:
        stream.cancel()


@each_server
async def test_templates_and_completions(client, server):
    uri, template = f"{server}://notes/7", f"{server}://notes/{{id}}"
    assert (await client.request("resources/read", {"uri": uri}))["contents"][0]["uri"] == uri
    for ref, own_name in [
        ({"type": "ref/prompt", "name": f"{server}_greet"}, "greet"),
        ({"type": "ref/resource", "uri": template}, template),
    ]:
        asked = {"ref": ref, "argument": {"name": "x", "value": "B"}}
        result = await client.request("completion/complete", asked)
        assert result["completion"]["values"] == [own_name, "B"]


async def test_a_mirrored_argument_reaches_a_modern_server_as_a_header(client):
    encoded = "=?base64?SMOgIE7hu5lp?="
    mirrors = client.modern and hasattr(client, "http")
    options = {"headers": {"Mcp-Param-Region": encoded}} if mirrors else {}
    assert (
        json.loads(await client.text("modern_region", {"region": "Hà Nội"}, **options)) == encoded
    )


@each_server
@pytest.mark.parametrize("sent", [None, "west", "=?base64?!?="])
async def test_a_mirrored_argument_must_match_its_header(served, server, sent):
    async with served.client() as client:
        with pytest.raises(RpcError) as refused:
            await client.call(
                f"{server}_region", {"region": "east"}, headers={"Mcp-Param-Region": sent}
            )
    assert (refused.value.status, refused.value.code) == (400, -32020)


async def test_a_private_result_is_cached_for_its_own_caller_alone(served):
    async with served.client(agent="one") as one, served.client(agent="two") as two:
        reads = [
            await it.request("resources/read", {"uri": "modern://note"}) for it in (one, two, one)
        ]
    first, other, again = (it["contents"][0]["text"] for it in reads)
    assert first == again != other
    assert {it["cacheScope"] for it in reads} == {"private"}
    assert 0 < reads[2]["ttlMs"] <= reads[0]["ttlMs"] <= 600_000


async def test_a_capability_that_the_server_needs_is_a_400_with_its_data(served):
    async with served.client() as client:
        with pytest.raises(RpcError) as refused:
            await client.call("modern_ask")
    assert (refused.value.status, refused.value.code) == (400, -32021)
    assert refused.value.data["requiredCapabilities"].keys() == ABLE.keys()
