"""Loopback servers that say exactly the bytes they are told to, and a resolver without DNS."""

import asyncio
import contextlib
import re
import socket
from ipaddress import ip_address

from lockgate.config.limits import Limits
from lockgate.config.schema import Rules
from lockgate.net.client import Net


def reply(body=b"ok", status=200, **headers):
    lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {status} X\r\nContent-Length: {len(body)}\r\n{lines}\r\n".encode() + body


class Peer:
    """Answers requests with `script` in turn, and then with its last step again. A step is bytes,
    None to hang up, or an async function of (reader, writer), after which it hangs up."""

    def __init__(self, *script, tls=None):
        self.script, self.tls = list(script) or [reply()], tls
        self.requests, self.received = [], b""
        self.opened = self.closed = 0
        self._tasks = []

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0, ssl=self.tls)
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"{'https' if self.tls else 'http'}://127.0.0.1:{self.port}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _serve(self, reader, writer):
        self.opened += 1
        self._tasks.append(asyncio.current_task())
        ended = (OSError, asyncio.IncompleteReadError, asyncio.CancelledError)
        with contextlib.closing(writer), contextlib.suppress(*ended):
            while first := await reader.read(1):
                self.received += first
                head = first + await reader.readuntil(b"\r\n\r\n")
                length = re.search(rb"Content-Length: (\d+)", head)
                self.requests.append(
                    head + await reader.readexactly(int(length[1]) if length else 0)
                )
                step = self.script.pop(0) if len(self.script) > 1 else self.script[0]
                if not isinstance(step, bytes):
                    if step:
                        await step(reader, writer)
                    break
                writer.write(step)
        self.closed += 1


def says(data):
    """A step that writes and hangs up."""

    async def step(_, writer):
        writer.write(data)

    return step


def make_net(rules=None, **limits):
    """A name under .test, or 127.0.0.1, is loopback. No other exists."""

    async def resolve(host):
        if host == "127.0.0.1" or host.endswith(".test"):
            return [ip_address("127.0.0.1")]
        raise socket.gaierror(socket.EAI_NONAME, "unknown")

    return Net(rules or Rules(), Limits(**limits), resolve)


async def get(client, url, max_bytes=1 << 20, method="GET", **options):
    return await client.fetch(method, url, max_bytes=max_bytes, seconds=60, **options)
