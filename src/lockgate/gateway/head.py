"""A request's line and headers. Clients repeat all of them but the length, so each is read once."""

import functools
from urllib.parse import unquote

import httptools
from msgspec import Struct

from lockgate.gateway import asgi

SEPARATOR = b"\0"  # The parser allows it in no part of a head.
_KNOWN_BYTES = 4096  # A longer head is not kept,
_KNOWN_FIELDS = 32  # nor one with more headers: each takes 200 bytes, however short it is.


class Head(Struct, frozen=True):
    line: dict[str, object]  # As in an ASGI scope.
    fields: list[tuple[bytes, bytes]]
    headers: dict[str, str]
    waits: bool  # Its client sends the body only after a 100 Continue.


def read(text: bytes, version: str) -> Head:
    """`text` joins the method, the target, and each header's name and value. Raises ValueError."""
    small = len(text) <= _KNOWN_BYTES and text.count(SEPARATOR) // 2 <= _KNOWN_FIELDS
    return _known(text, version) if small else _parse(text, version)


def _parse(text: bytes, version: str) -> Head:
    method, target, *rest = text.split(SEPARATOR)
    pairs = zip(rest[::2], rest[1::2], strict=True)
    fields = [(name.lower(), value.rstrip(b" \t")) for name, value in pairs]
    headers, url = asgi.decoded(fields), httptools.parse_url(target)
    # HTTP/1.0 has no transfer coding, and we undo no other (RFC 9112, section 6.1).
    coding = headers.get("transfer-encoding")
    if coding is not None and (coding.lower() != "chunked" or version != "1.1"):
        raise ValueError("a body whose end or coding is in doubt")
    line: dict[str, object] = {
        "http_version": version,
        "method": method.decode(),
        "path": unquote(url.path.decode("ascii")),
        "raw_path": url.path,
        "query_string": url.query or b"",
    }
    waits = version == "1.1" and headers.get("expect", "").lower() == "100-continue"
    return Head(line, fields, headers, waits)


_known = functools.lru_cache(1024)(_parse)
