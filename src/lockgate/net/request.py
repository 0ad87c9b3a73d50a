"""A request as bytes."""

from collections.abc import Mapping

from lockgate.net.proxies import Proxy
from lockgate.net.urls import Url
from lockgate.protocol.errors import ServerError
from lockgate.protocol.identity import __version__

# Some servers hold back a compressed event stream, so only whole documents are asked for zipped.
_DEFAULTS = {
    "user-agent": f"User-Agent: lockgate/{__version__}",
    "accept-encoding": "Accept-Encoding: identity",
}
_FRAMING = ("content-length", "transfer-encoding", "connection", "upgrade", "expect")


def encode(
    method: str, url: Url, headers: Mapping[str, str], body: bytes, proxy: Proxy | None
) -> bytes:
    """Of two headers whose names differ only in case, the later is sent."""
    lines = {"host": f"Host: {url.authority}", **_DEFAULTS}
    for name, value in headers.items():
        if (key := name.lower()) not in _FRAMING:
            lines[key] = f"{name}: {value}"
    text = "".join(lines.values())
    if not text.isprintable() and not text.replace("\t", " ").isprintable():
        problem = "A header holds a character that a header cannot carry"
        raise ServerError("header_invalid", problem, endpoint=url.origin).never_ran()
    if body or method == "POST":
        lines["content-length"] = f"Content-Length: {len(body)}"
    fields = "\r\n".join(lines.values())
    # A proxy reads a plain request itself, and sees nothing of a tunnelled one.
    origin, login = (url.origin, proxy.header) if proxy and url.scheme == "http" else ("", "")
    head = f"{method} {origin}{url.path}{url.query} HTTP/1.1\r\n{fields}\r\n{login}\r\n"
    return head.encode() + body
