"""Opening connections as the host does, and listening to them."""

import json
import sys

import msgspec

from lockgate.auth.credentials import Credentials
from lockgate.config.limits import Limits
from lockgate.config.schema import PROFILES
from lockgate.config.variables import resolve
from lockgate.model.entry import Entry
from lockgate.model.server import Declared
from lockgate.net.client import Net
from lockgate.upstream.connection import Connection
from lockgate.upstream.handshake import Handshaker
from tests.support.processes import PATIENCE

ASKABLE = {"elicitation": {}}
# Long enough for a busy machine. A test of one of these limits shortens that one.
PATIENT = {"handshake_seconds": PATIENCE, "probe_seconds": PATIENCE}


class Heard(list):
    """A listener, and an exchange's `notify`."""

    deaths = 0

    def notified(self, method, params):
        self.append((method.removeprefix("notifications/"), params))

    def closed(self):
        self.deaths += 1


class Opener:
    def __init__(self, folder):
        self.folder = folder
        self.net = Net(PROFILES["local"], Limits())
        self.opened = []

    async def __call__(self, entry, limits=None, name="test", credentials=None, **options):
        source = str(self.folder / "lockgate.toml")
        declared = Declared(name, msgspec.convert(entry, Entry), source, "user", str(self.folder))
        target = resolve(declared, {})
        listener = options.pop("listener", None)
        handshaker = Handshaker(
            target,
            net=self.net,
            credentials=credentials or Credentials(target.headers),
            limits=Limits(**PATIENT | (limits or {})),
            **{"capabilities": ASKABLE} | options,
        )
        connection = await Connection.open(handshaker, listener)
        self.opened.append(connection)
        return connection

    async def close(self):
        for connection in self.opened:
            await connection.close()
        await self.net.close()


async def call(connection, name, exchange=None, meta=None, **arguments):
    params = {"name": name, "arguments": arguments} | ({"_meta": meta} if meta else {})
    return await connection.request("tools/call", params, exchange)


async def answer(connection, name, asked, reply, exchange):
    responses = dict.fromkeys(asked["inputRequests"], reply)
    params = {"name": name, "requestState": asked["requestState"], "inputResponses": responses}
    return await connection.request("tools/call", params, exchange)


def text(result):
    return result["content"][0]["text"]


def said(result):
    return json.loads(text(result))


def script(body, **keys):
    """The entry of a legacy stdio server that runs `body` for each request after the handshake."""
    source = f"""
import json, os, sys, time
def out(data):
    sys.stdout.buffer.write(data if type(data) is bytes else json.dumps(data).encode() + b"\\n")
    sys.stdout.flush()
def reply(result):
    out(dict(jsonrpc="2.0", id=message["id"], result=result))
for line in sys.stdin:
    message = json.loads(line)
    if message.get("method") == "initialize":
        reply(dict(protocolVersion="2025-11-25", capabilities=dict(tools=dict())))
    elif "id" in message:
        exec({body!r})
"""
    return {"command": sys.executable, "args": ["-ISc", source], "era": "legacy", **keys}
