"""The stdio door, as a process."""

import asyncio
import json
import signal

import psutil
import pytest

from lockgate.protocol import messages
from lockgate.protocol.errors import RpcError
from tests.gateway import peer
from tests.support.clients import ERAS, Client
from tests.support.gateway import Project
from tests.support.processes import eventually


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return (
        Project(tmp_path_factory.mktemp("stdio"))
        .write(
            servers={"peer": peer.entry() | {"prefix": ""}},
            agents={"narrow": {"servers": ["peer"], "tools": ["echo"]}},
            limits={"request_bytes": 100_000, "calls_in_flight": 8},
        )
        .approve()
    )


async def holding(client, *keys):
    return json.loads(await client.text("seen"))["held"] == list(keys)


def test_a_pipe_of_requests_gets_every_answer_and_nothing_else(project):
    old, new = Client("legacy"), Client("modern")
    lines = [
        old.message("ping", id=1),
        old.message("initialize", {"protocolVersion": "2025-06-18", "capabilities": {}}, id=2),
        messages.notification("notifications/initialized"),
        old.message("tools/call", {"name": "echo"}, id=3),
        new.message("tools/call", {"name": "echo"}, id=4),
        new.message("subscriptions/listen", {"notifications": {"toolsListChanged": True}}, id=5),
    ]
    ran = project.run(
        "--trace", "stdio", stdin="\ufeff" + "\r\n\r\n".join(map(json.dumps, lines))
    ).ok()
    answers = {it["id"]: it["result"] for it in map(json.loads, ran.out.splitlines()) if "id" in it}
    assert sorted(answers) == [1, 2, 3, 4, 5]
    assert answers[2]["protocolVersion"] == "2025-06-18"
    assert answers[3]["content"] == answers[4]["content"]
    assert "resultType" not in answers[3]
    assert answers[4]["resultType"] == answers[5]["resultType"] == "complete"
    assert "client -> " in ran.err


def test_reaching_a_tool_list_imports_nothing_heavy(project, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    request = json.dumps(Client("modern").message("tools/list"))
    ran = project.run("stdio", "--agent", "narrow", stdin=request).ok()
    assert [tool["name"] for tool in ran.json["result"]["tools"]] == ["echo"]
    lines = ran.err.splitlines()
    imported = {line.split("|")[-1].strip() for line in lines if line.startswith("import time:")}
    heavy = {"mcp", "jsonschema_rs", "jwt", "keyring", "psycopg", "rich", "starlette", "uvicorn"}
    heavy |= {"typer", "pydantic"}
    assert "lockgate.host.core" in imported
    assert imported & heavy == set()


def test_the_lockfile_is_asked_for_however_the_command_is_spelled(project):
    for options in (
        "--locked",
        "--locked --agent narrow",
        "--agent narrow --locked",
        "--agent=narrow --locked",
    ):
        ran = project.run("stdio", *options.split())
        assert ran.status and "lockgate.lock" in ran.err


def test_an_unknown_agent_is_a_usage_error(project):
    ran = project.run("stdio", "--agent", "nobody")
    assert (ran.status, ran.out) == (2, "")
    assert "The agents are: narrow" in ran.err


@pytest.mark.parametrize("era", ERAS)
async def test_bad_lines_are_named_and_harm_no_other_call(project, era):
    async with project.stdio(era) as client:
        other = client.start(client.text("hold", {"key": "k"}))
        await eventually(lambda: holding(client, "k"))
        long = {"method": "tools/call", "params": {"name": "x" * 600_000}}
        cases = [
            (b"{broken", None, -32700),
            (b"[" * 500 + b"]" * 500, None, -32700),
            (b"[]", None, -32600),
            ({"jsonrpc": "2.0", "id": "p", "method": "tools/list", "params": 1}, "p", -32602),
            ({"jsonrpc": "2.0", "id": "first", **long}, "first", -31000),
            ({**long, "jsonrpc": "2.0", "id": 77}, 77, -31000),
        ]
        for line, _, _ in cases:
            await client.send(line)
        await client.send(messages.result("never asked", {}))
        await client.notify("notifications/cancelled", {"requestId": {}})
        await client.text("release", {"key": "k"})
        assert await other == "k"
    assert [(it["id"], it["error"]["code"]) for it in client.heard] == [it[1:] for it in cases]


async def test_overload_is_refused_and_cancelling_frees_the_slots(project):
    async with project.stdio() as client:
        for n in range(100, 108):
            await client.send(
                client.message("tools/call", {"name": "hold", "arguments": {"key": str(n)}}, n)
            )
        with pytest.raises(RpcError, match="limit of 8"):
            await client.call("echo")
        for n in range(100, 108):
            await client.notify("notifications/cancelled", {"requestId": n})

        async def freed():
            try:
                return await holding(client)
            except RpcError:
                return False

        await eventually(freed)
    assert client.heard == []  # A cancelled request gets no answer.


@pytest.mark.parametrize("end", ["input ends", "SIGTERM"])
async def test_it_leaves_no_child_behind_even_with_a_question_open(project, end):
    async with project.stdio("legacy", capabilities={"elicitation": {}}) as client:
        child = psutil.Process(int(await client.text("pid")))
        call = client.start(client.call("write"))
        await eventually(lambda: client.heard)
        if end == "SIGTERM":
            client.process.send_signal(signal.SIGTERM)
        else:
            client.process.stdin.close()
        assert await client.process.wait() == 0
        [outcome] = await asyncio.gather(call, return_exceptions=True)
    assert isinstance(outcome, RpcError)
    assert not child.is_running()
