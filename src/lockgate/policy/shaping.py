"""Tool results as text: for callers that take nothing else, and for the audit log."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Raw

from lockgate.protocol import raw, wire
from lockgate.protocol.messages import tool_text
from lockgate.protocol.wire import Json, as_list

_ONLY_BINARY = "[The result held only binary content, which was left out.]"
_LONGEST_CHARACTER = 4  # In bytes.


def text_of(result: Json) -> str:
    """Text blocks joined, links as their URI, and structured content where there is no text."""
    return "\n".join(
        part if isinstance(part, str) else wire.encode(part[0]).decode() for part in _parts(result)
    )


def strings(value: Any) -> Iterator[str]:
    """At any depth, without the keys of objects."""
    if type(value) is str:
        yield value
    elif type(value) in (dict, list):
        for item in value.values() if type(value) is dict else value:
            yield from strings(item)


def as_text(result: Json, max_bytes: int) -> Json:
    """A finished result as one text block of at most `max_bytes`. Any other passes as it is."""
    if result.get("resultType", "complete") != "complete":
        return result
    text = text_of(result)
    if not text and any(
        block.get("type") != "text" for block in wire.objects(result.get("content"))
    ):
        text = _ONLY_BINARY
    if (size := len(text.encode(errors="surrogatepass"))) > max_bytes:
        note = f"\n[Cut: the whole result has {size} bytes, and the limit is {max_bytes}.]"
        text = _cut(text, max(0, max_bytes - len(note))) + note[:max_bytes]
    shaped = tool_text(text)
    return {**shaped, "isError": result["isError"] is True} if "isError" in result else shaped


def for_log(result: Json, max_bytes: int) -> str:
    """An excerpt that says so if it is not the whole text."""
    room, text = max_bytes + _LONGEST_CHARACTER, None
    if len(blocks := as_list(result.get("content"))) == 1 and type(block := blocks[0]) is dict:
        text = block.get("type") == "text" and block.get("text")  # As most results are.
        if type(text) is Raw:
            text = raw.text(text, room)
    if type(text) is not str or not text:
        text = excerpt(result, room)
    if len(text) <= max_bytes and text.isascii():
        return text
    data = text[:room].encode(errors="replace")
    note = f" [cut at {max_bytes} bytes]" if len(data) > max_bytes else ""
    return data[:max_bytes].decode(errors="ignore") + note


def excerpt(result: Json, max_bytes: int) -> str:
    """The start of any result. Mask the result first: a cut could split a secret."""
    is_tool_result = "content" in result or "structuredContent" in result
    pieces: list[str] = []
    room = max_bytes
    for piece in _pieces(_parts(result, max_bytes) if is_tool_result else [(result,)], max_bytes):
        pieces.append(piece)
        if (room := room - len(piece)) <= 0:
            break
    return _cut("".join(pieces), max_bytes)


def _parts(result: Json, length: int = sys.maxsize) -> Iterator[str | tuple[Any]]:
    """What a model can read: texts, and structured content in a tuple, not yet serialised.
    A raw text is decoded only as far as it takes to have `length` characters."""
    has_text = False
    for block in wire.objects(result.get("content")):
        kind = block.get("type")
        holder = block.get("resource") if kind == "resource" else block
        if kind in ("text", "resource", "resource_link") and type(holder) is dict:
            text = holder.get("uri" if kind == "resource_link" else "text")
            if type(text) is Raw:
                text = raw.text(text, length)
            if type(text) is str and text:
                has_text |= kind == "text"
                yield text
    if not has_text and result.get("structuredContent") is not None:
        yield (result["structuredContent"],)


def _pieces(parts: Iterable[str | tuple[Any]], length: int) -> Iterator[str]:
    for index, part in enumerate(parts):
        if index:
            yield "\n"
        if isinstance(part, str):
            yield part[:length]
        else:
            yield from _json_pieces(part[0], length)


def _json_pieces(value: Any, length: int) -> Iterator[str]:
    """Compact JSON, made only as far as it is read."""
    if type(value) is dict:
        yield "{"
        for index, (key, child) in enumerate(value.items()):
            yield f"{',' if index else ''}{wire.text(key[:length])}:"
            yield from _json_pieces(child, length)
        yield "}"
    elif type(value) is list:
        yield "["
        for index, child in enumerate(value):
            yield "," if index else ""
            yield from _json_pieces(child, length)
        yield "]"
    elif type(value) is Raw:
        yield raw.start(value, length + 2 * raw.ESCAPE_BYTES).decode()
    else:
        yield wire.text(value[:length] if type(value) is str else value)


def _cut(text: str, max_bytes: int) -> str:
    """Never in the middle of a character. A lone surrogate becomes `?`."""
    return text[:max_bytes].encode(errors="replace")[:max_bytes].decode(errors="ignore")
