"""Two gateways on one store, with each request going to the next."""

import json

import pytest

from lockgate.protocol.errors import RpcError
from tests.gateway.peer import Peer
from tests.support.clients import ERAS, HttpClient
from tests.support.postgres import Cluster
from tests.support.processes import eventually

ACCEPTS = {
    "capabilities": {"elicitation": {}},
    "answer": lambda method, params: {"action": "accept", "content": {"name": "An"}},
}


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, project):
    if request.param == "sqlite":
        return {}
    project.variables["LOCKGATE_SECRET_KEY"] = "a key that every replica shares, and long enough"
    return {"store": request.getfixturevalue("cluster").database()}


@pytest.fixture
async def fleet(project, store, start, stack, peer):
    old = await stack.enter_async_context(Peer("legacy").serving())
    servers = {"peer": {"url": peer.url, "prefix": ""}, "old": {"url": old.url}}
    first = await start(servers=servers, **store)
    second = await stack.enter_async_context(project.gateway())

    def connect(era, **options):
        return stack.enter_async_context(HttpClient([first.url, second.url], era, **options))

    connect.first, connect.second, connect.old = first, second, old
    return connect


async def test_consent_and_questions_go_on_wherever_the_answer_lands(fleet, peer):
    for era in ERAS:
        client = await fleet(era, **ACCEPTS)
        await client.text("write")
        for name in ("ask", "old_ask"):
            assert json.loads(await client.text(name))["content"] == {"name": "An"}
    assert [call["name"] for call in peer.calls].count("write") == 2
    assert len(fleet.old.calls) == 2  # Each parked call ran once.


async def test_a_legacy_session_is_one_session_on_every_replica(fleet, peer):
    client = await fleet("legacy")
    client.start(client.call("hold", {"key": "k"}, id=9))
    await eventually(lambda: peer.held)
    await client.notify("notifications/cancelled", {"requestId": 9})
    await eventually(lambda: peer.cancelled == ["k"])

    replaced, stream = await client.listen(), await client.listen()
    await eventually(replaced.done)
    listed = await client.list("resources/list", "resources")
    [uri] = [it["uri"] for it in listed if "old" not in it["uri"]]  # Both servers have a note.
    await client.request("ping")  # So that the replica without the stream gets what follows.
    await client.request("resources/subscribe", {"uri": uri})
    await eventually(lambda: peer.watched == {"peer://note"})

    async def updated():
        peer.announce("resources/updated", uri="peer://note")
        return client.of("resources/updated")

    assert (await eventually(updated))[0] == {"uri": uri}

    await client.request("ping")
    async with client.http.delete(next(client.urls), headers=client.headers):
        await eventually(stream.done)
    for _ in range(2):
        with pytest.raises(RpcError) as refused:
            await client.request("ping")
        assert refused.value.status == 404


@pytest.mark.parametrize("store", ["postgres"], indirect=True)
async def test_while_the_database_is_away_known_sessions_still_read(fleet, cluster, peer):
    client = await fleet("legacy", **ACCEPTS)
    for _ in range(4):
        await client.text("echo")
    cluster.stop()
    try:
        for _ in range(2):
            await client.text("echo")
        with pytest.raises(RpcError) as refused:
            await fleet("legacy")
        assert (refused.value.status, refused.value.headers["Retry-After"]) == (503, "1")
        async with client.http.get(f"{fleet.first.base}/readyz") as response:
            assert (response.status, await response.json()) == (200, {"status": "degraded"})
    finally:
        cluster.start()

    async def ready(served):
        async with client.http.get(f"{served.base}/readyz") as response:
            return await response.json() == {"status": "ok"}

    await eventually(lambda: ready(fleet.first))
    await eventually(lambda: ready(fleet.second))
    await client.text("write")
    assert [call["name"] for call in peer.calls].count("write") == 1
