"""The servers as they are deployed: processes on PostgreSQL, behind an issuer's tokens."""

import asyncio
import contextlib
import json
import os
import sys
from pathlib import Path

import pytest

from lockgate.protocol.errors import RpcError
from tests.support import processes
from tests.support.clients import HttpClient
from tests.support.gateway import Project
from tests.support.issuer import issuing

FOLDER = Path(__file__).parents[1]
ENDPOINTS = ("authorization", "token", "registration")
YES = {"action": "accept", "content": {"confirm": True}}


@contextlib.asynccontextmanager
async def started(module, port, log, **variables):
    command = [sys.executable, "-m", module, "--port", port]
    with contextlib.ExitStack() as stack:
        options = {"env": os.environ | variables, "stderr": stack.enter_context(log.open("a"))}
        listening = processes.listening(command, port, cwd=FOLDER, **options)
        await asyncio.to_thread(stack.enter_context, listening)
        yield


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


async def test_only_a_token_for_this_server_is_taken_and_check_agrees(on_postgres, tmp_path):
    port, log = processes.free_port(), tmp_path / "log"
    url = f"http://127.0.0.1:{port}/mcp"
    settings = {"ORDERS_URL": url, "ORDERS_DATABASE": on_postgres.reader}
    async with (
        issuing() as issuer,
        started("orders.support", port, log, ORDERS_ISSUER=issuer.url, **settings),
    ):
        good = bearer(issuer.token(url, scope="orders:read"))
        for era in ("modern", "legacy"):
            async with HttpClient(url, era, headers=good) as client:
                assert "neighbour" in await client.text("get_order", {"number": "SO-000001"})
                assert "Mcp-Session-Id" not in client.headers
        for headers, status in [
            ({}, 401),
            (bearer(issuer.token("https://other.example/mcp", scope="orders:read")), 401),
            (bearer(issuer.token(url, scope="orders:cancel")), 403),
            (good | {"Origin": "https://other.example"}, 403),
        ]:
            client = HttpClient(url, headers=headers)
            async with client, client.post(client.message("tools/list")) as response:
                assert response.status == status
        issuer.metadata = {
            **{f"{name}_endpoint": f"{issuer.url}/{name}" for name in ENDPOINTS},
            "code_challenge_methods_supported": ["S256"],
        }
        header = f"Authorization: {good['Authorization']}"
        checked = await Project(tmp_path).acli("check", url, "--header", header)
        assert "No findings" in checked.ok().out
    lines = [json.loads(line) for line in log.read_text().splitlines() if line.startswith("{")]
    assert [(line["caller"], line["tool"]) for line in lines] == [("an", "get_order")] * 2


@pytest.mark.parametrize("database", ["on_postgres"], indirect=True)
async def test_a_cancel_begun_on_one_instance_ends_on_another(database, order, tmp_path):
    url, log = "https://orders.example/cancel", tmp_path / "log"
    ports = [processes.free_port() for _ in range(2)]
    first, second = (f"http://127.0.0.1:{port}/cancel" for port in ports)
    params = {"name": "cancel_order", "arguments": {"number": order, "reason": "Too late"}}
    async with issuing() as issuer:
        settings = {
            "ORDERS_URL": url,
            "ORDERS_ISSUER": issuer.url,
            "ORDERS_CANCEL_DATABASE": database.canceller,
            "ORDERS_STATE_KEYS": os.urandom(32).hex(),
        }

        async def send(instance, params, user="an", **options):
            token = issuer.token(url, scope="orders:cancel", sub=user)
            options |= {"headers": bearer(token) | {"Host": "orders.example"}}
            async with HttpClient(instance, capabilities={"elicitation": {}}, **options) as client:
                return await client.request("tools/call", params)

        async with started("orders.cancel", ports[0], log, **settings):
            asked = await send(first, params)
            declined = await send(
                first, params, era="legacy", answer=lambda *_: {"action": "decline"}
            )
            assert "did not confirm" in declined["content"][0]["text"]
        state = asked["requestState"]
        answers = {"inputResponses": dict.fromkeys(asked["inputRequests"], YES)}
        again = params | answers | {"requestState": state}
        async with started("orders.cancel", ports[1], log, **settings):
            assert (await send(second, params | answers))["resultType"] == "input_required"
            for wrong, user in [
                ({"requestState": state[:-8] + "A" * 8}, "an"),
                ({"arguments": {"number": "SO-000001", "reason": "Too late"}}, "an"),
                ({}, "bea"),
            ]:
                with pytest.raises(RpcError, match="requestState"):
                    await send(second, again | wrong, user)
            assert (await send(second, again))["structuredContent"]["changed"]
    row = database.run("SELECT status, cancelled_by FROM orders WHERE number = %s", order)
    assert row == [("cancelled", "an")]
