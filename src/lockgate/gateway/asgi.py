"""The part of ASGI that the HTTP transport needs."""

import functools
from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from typing import Any

from lockgate.protocol import wire

Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[MutableMapping[str, Any]]]
Send = Callable[[MutableMapping[str, Any]], Awaitable[None]]

HEADERS = "lockgate.headers"  # In a scope, from our own server: what `headers_of` gives.


def path_of(scope: Scope) -> str:
    """The path below the point where the application is mounted."""
    path: str = scope["path"]
    root = scope.get("root_path")
    return path[len(root) :] if root and path.startswith(root + "/") else path


def headers_of(scope: Scope) -> dict[str, str]:
    """By lower-case name. A repeated header is joined, so it cannot be taken as either value."""
    return scope.get(HEADERS) or decoded([(k, v.strip(b" \t")) for k, v in scope["headers"]])


def decoded(fields: list[tuple[bytes, bytes]]) -> dict[str, str]:
    headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in fields}
    if len(headers) == len(fields):
        return headers
    values: dict[str, list[str]] = {}
    for name, value in fields:
        values.setdefault(name.decode("latin-1"), []).append(value.decode("latin-1"))
    return {name: ", ".join(each) for name, each in values.items()}


def encoded(headers: Mapping[str, str]) -> list[tuple[bytes, bytes]]:
    return list(map(_encoded, headers.items()))


@functools.lru_cache(64)
def _encoded(field: tuple[str, str]) -> tuple[bytes, bytes]:
    return field[0].lower().encode(), field[1].encode("latin-1")


async def respond(
    send: Send, status: int, body: bytes | wire.Json = b"", headers: Mapping[str, str] | None = None
) -> None:
    """A whole response. A dict is sent as JSON."""
    lines = encoded(headers) if headers else []
    if isinstance(body, dict):
        body = wire.dumps(body)
        lines.append((b"content-type", b"application/json"))
    if status != 204:
        lines.append((b"content-length", b"%d" % len(body)))
    await send({"type": "http.response.start", "status": status, "headers": lines})
    await send({"type": "http.response.body", "body": body})
