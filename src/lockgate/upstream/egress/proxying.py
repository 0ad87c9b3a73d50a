"""Going out through the user's HTTP proxy on behalf of a confined server.

The server itself never talks to the proxy, which would take it to any host.
"""

import asyncio
import contextlib
import re
import socket
from collections.abc import Mapping

from lockgate.model.hosts import Host
from lockgate.net import urls
from lockgate.net.proxies import Proxy, proxy_for
from lockgate.net.urls import Url
from lockgate.protocol.errors import ServerError
from lockgate.upstream.egress import PROXY_VARIABLES

_HEAD_BYTES = 65536
_HEAD = re.compile(rb"([A-Z]+) (/[!-~]*) (HTTP/1\.[01])\r\n((?:[\w-]+:[^\r\n\0]*\r\n)*)\r\n")
_NOT_PLAIN = re.compile(rb"^(?:upgrade|transfer-encoding):", re.IGNORECASE | re.MULTILINE)
_LENGTH = re.compile(rb"^content-length:[ \t]*(\d{1,15})[ \t]*\r$", re.IGNORECASE | re.MULTILINE)
_REPLACED = re.compile(
    rb"^(?:host|connection|content-length|proxy-[\w-]+):.*\n", re.IGNORECASE | re.MULTILINE
)


def url_of(host: str, port: int) -> Url:
    return urls.parse(f"{'http' if port == 80 else 'https'}://{Host(host, port)}")


def applies(host: str, environ: Mapping[str, str]) -> bool:
    return bool(_proxies(host, environ))


def ports(environ: Mapping[str, str]) -> set[int]:
    """Of every proxy that is named, of whatever kind."""
    values = [value for name, value in environ.items() if name.lower() in PROXY_VARIABLES]
    return {int(port) for it in values for port in re.findall(r":(\d{1,5})/?$", it.strip())}


def _proxies(host: str, environ: Mapping[str, str]) -> list[Proxy]:
    found = []
    for port in (80, 443):
        with contextlib.suppress(ServerError):
            found.append(proxy_for(url_of(host, port), environ))
    return [it for it in found if it]


async def read_head(inner: socket.socket) -> bytes:
    """As much as it takes to see an HTTP request's head, or that there is none."""
    data = b""
    while b"\r\n\r\n" not in data and len(data) < _HEAD_BYTES:
        if not (more := await asyncio.get_running_loop().sock_recv(inner, _HEAD_BYTES)):
            break
        data += more
    return data


def plain_request(data: bytes, url: Url, proxy: Proxy) -> tuple[bytes, int] | None:
    """The start of a request as a proxy wants it, and how many bytes of its body are to come.

    Most proxies open no tunnel to port 80. Nothing past this one request may be sent, since the
    next could name another host. None if it needs a tunnel all the same.
    """
    if not (head := _HEAD.match(data)) or _NOT_PLAIN.search(head[4]):
        return None
    length = int(found[1]) if (found := _LENGTH.search(head[4])) else 0
    ours = f"Host: {url.authority}\r\nConnection: close\r\n{proxy.header}"
    ours += f"Content-Length: {length}\r\n" if found else ""
    line = b"%b %b%b %b\r\n" % (head[1], url.origin.encode(), head[2], head[3])
    body = data[head.end() :][:length]
    return line + ours.encode() + _REPLACED.sub(b"", head[4]) + b"\r\n" + body, length - len(body)
