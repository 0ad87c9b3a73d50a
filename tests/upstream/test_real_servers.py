"""Servers built on the official SDKs, over each transport that they offer."""

import os
import subprocess
import sys

import pytest

from lockgate.protocol.versions import LEGACY, MODERN
from lockgate.upstream.call import RequestOptions
from tests.support import needs
from tests.support.processes import eventually, free_port, listening
from tests.upstream.peers import ASKABLE, Heard, answer, call, text

PYTHON_SERVER = """
import sys
from mcp.server.mcpserver import Context, MCPServer
server = MCPServer("real")
@server.tool()
async def count(ctx: Context) -> str:
    await ctx.report_progress(1, 1)
    return "counted"
server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
"""
# The server listens on every address unless it is told otherwise.
LOOPBACK_ONLY = """
const net = require("net"), listen = net.Server.prototype.listen;
net.Server.prototype.listen = function (port, done) {
  return listen.call(this, Number(port), "127.0.0.1", done);
};
"""


@pytest.mark.parametrize("transport", ["stdio", "http", "sse"])
async def test_the_everything_server(connect, stack, tmp_path, transport):
    node, program = needs.node_command("mcp-server-everything")
    entry = {"command": node, "args": [program]}
    if transport != "stdio":
        mode, path = ("sse", "sse") if transport == "sse" else ("streamableHttp", "mcp")
        (tmp_path / "loopback.cjs").write_text(LOOPBACK_ONLY)
        port, command = free_port(), [node, "-r", tmp_path / "loopback.cjs", program, mode]
        env = os.environ | {"PORT": str(port)}
        stack.enter_context(listening(command, port, env=env, stdout=subprocess.DEVNULL))
        entry = {"url": f"http://127.0.0.1:{port}/{path}"}
    changes, reports = Heard(), Heard()
    connection = await connect(entry, listener=changes)
    assert (connection.handshake.transport, connection.handshake.version) == (transport, LEGACY[0])

    exchange = RequestOptions(caller="an", capabilities=ASKABLE, notify=reports.notified)
    slow = "trigger-long-running-operation"
    await call(connection, slow, exchange, {"progressToken": "mine"}, duration=0.1, steps=2)
    assert [(p["progressToken"], p["progress"]) for _, p in reports] == [("mine", 1), ("mine", 2)]

    asked = await call(connection, "trigger-elicitation-request", exchange)
    reply = {"action": "accept", "content": {"name": "Ada"}}
    assert "Ada" in str(
        await answer(connection, "trigger-elicitation-request", asked, reply, exchange)
    )

    uri = (await connection.list_all("resources/list")).items[0]["uri"]
    await connection.watch(frozenset({uri}))
    await call(connection, "toggle-subscriber-updates")
    await eventually(lambda: ("resources/updated", {"uri": uri}) in changes)
    await call(connection, "toggle-subscriber-updates")


async def test_the_python_sdk_in_both_eras(connect, stack):
    port = free_port()
    stack.enter_context(listening([sys.executable, "-c", PYTHON_SERVER, port], port))
    for era, version in (("auto", MODERN), ("legacy", LEGACY[0])):
        entry, reports = {"url": f"http://127.0.0.1:{port}/mcp", "era": era}, Heard()
        connection = await connect(entry, listener=Heard())
        assert connection.handshake.version == version
        assert [tool["name"] for tool in (await connection.list_all("tools/list")).items] == [
            "count"
        ]
        exchange = RequestOptions(notify=reports.notified)
        assert text(await call(connection, "count", exchange, {"progressToken": 0})) == "counted"
        assert [params["progressToken"] for _, params in reports] == [0]
