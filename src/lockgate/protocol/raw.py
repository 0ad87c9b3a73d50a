"""JSON that is passed on as the server wrote it, without being decoded.

1. Only a tool result's long texts and its structured content stay raw. All that says what the
   message is gets decoded and written again, so the next parser sees no second id, type or URI.
2. A raw value is valid JSON in UTF-8, within the depth limit, and on one line.
3. Whoever reads one reads all its strings with their escapes undone, under duplicate keys too.
"""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, Literal

import msgspec
from msgspec import Raw

from lockgate.protocol import lazy, wire
from lockgate.protocol.errors import RpcError
from lockgate.protocol.wire import Json

ESCAPE_BYTES = 6  # As in \u00e9.
_LEAST_BYTES = 16 * 1024  # A shorter value is decoded.
_MOST_BLOCKS = 100  # With more content blocks, decoding the whole is faster.
_PIECE = 256 * 1024  # No step holds the interpreter for long.
_PAYLOADS = ("text", "data", "blob")
_STRING = rb'"((?:[^"\\]++|\\.)*+)"?'  # The last one may have been cut.
# In no escape, surrogate pair or character: after six plain bytes, or before an escape.
_CUT = lazy.regex(rb"[^\\]{6}(?![\x80-\xbf])|[^\\](?=\\(?!u[dD][c-fC-F]))")
_STRINGS = lazy.regex(_STRING)
_SCALARS = lazy.regex(_STRING + rb"(\s*+:)?|(-?[0-9]++)([.eE][-+.eE0-9]*+)?")
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))  # Of UTF-8.
_BLANKS = bytes.maketrans(b'"\n\r\t', b"    ")
_ONE_LINE = bytes.maketrans(b"\n\r", b"  ")
_BRACKETS = bytes.maketrans(b"{}", b"[]")
_NOT_OUTLINE = bytes(set(range(256)) - set(b'[]{}"'))


class _Result(msgspec.Struct, forbid_unknown_fields=True):
    """An empty Raw stands for a member that is absent."""

    resultType: Literal["complete"] | msgspec.UnsetType = msgspec.UNSET
    content: list[dict[str, Raw]] | msgspec.UnsetType = msgspec.UNSET
    structuredContent: Raw = Raw()
    isError: Raw = Raw()
    _meta: Raw = Raw()


class _Response(msgspec.Struct, forbid_unknown_fields=True):
    jsonrpc: str
    id: int | str
    result: _Result


_response = msgspec.json.Decoder(_Response).decode
_members = msgspec.json.Decoder(dict[str, Raw]).decode


def tool_response(data: bytes, max_depth: int) -> Json | None:
    """A usual, successful result, with its bulk raw. Any other is for `wire.loads`, which accepts
    more and names any fault."""
    with contextlib.suppress(ValueError, msgspec.DecodeError, RecursionError, RpcError):
        wire.require_utf8(data)
        response = _response(data)
        usual = len(response.result.content or ()) <= _MOST_BLOCKS
        if usual and bytes(response.result.isError) in (b"", b"false"):
            result = _result(response.result, max_depth - 2)
            return {"jsonrpc": response.jsonrpc, "id": response.id, "result": result}
    return None


def is_in(result: Any) -> bool:
    """Whether a result has raw structured content, or a raw payload in a block."""
    if type(result) is not dict:
        return False
    if type(blocks := result.get("content")) is list and len(blocks) <= _MOST_BLOCKS:
        for block in blocks:
            members = block.get("resource", block) if type(block) is dict else None
            if type(members) is dict and Raw in map(type, members.values()):
                return True
    return type(result.get("structuredContent")) is Raw


def _result(members: _Result, depth: int) -> Json:
    result: Json = {}
    for name, value in msgspec.structs.asdict(members).items():
        if type(value) is list:
            result[name] = [_block(block, depth - 2) for block in value]
        elif type(value) is str:
            result[name] = value
        elif value and name == "structuredContent" and _is_long(value, b"{"):
            result[name] = _structured(value, depth)
        elif value:
            result[name] = _decoded(value, depth)
    return result


def _block(members: dict[str, Raw], depth: int) -> Json:
    block: Json = {}
    for name, value in members.items():
        if name in _PAYLOADS and _is_long(value, b'"'):
            block[name] = value
        elif name == "resource" and "type" in members and _is_long(value, b"{"):
            block[name] = _block(_members(value), depth - 1)
        else:
            block[name] = _decoded(value, depth)
    return block


def _is_long(value: Raw, opening: bytes) -> bool:
    return len(value) >= _LEAST_BYTES and bytes(memoryview(value)[:1]) == opening


def _decoded(value: Raw, depth: int) -> Any:
    if depth < 1 or len(value) > _PIECE:
        raise ValueError("too deep, or too much to decode before there is room for it")
    return wire.loads(bytes(value), depth, exact=True)


def _structured(value: Raw, depth: int) -> Raw:
    if _deeper_than(value, depth):
        raise ValueError("too deep")
    if not any(b"\n" in it or b"\r" in it for it in _slices(value)):
        return value
    # A line break is never inside a string.
    return Raw(b"".join([it.translate(_ONE_LINE) for it in _slices(value)]))


def more_objects_than(data: bytes, limit: int) -> bool:
    """Whether this JSON has more than so many objects and arrays."""
    if data.count(b"{") + data.count(b"[") <= limit:
        return False
    return sum(it.count(b"[") for it in _outlines(data)) > limit


def _deeper_than(value: Raw, limit: int) -> bool:
    depth = 0
    for outline in _outlines(value):
        before, depth = depth, depth + 2 * outline.count(b"[") - len(outline)
        left = b"[" * before + outline + b"]" * depth  # As a whole value of the same depth.
        for _ in range(limit):
            if not (left := left.replace(b"[]", b"")):  # The innermost level.
                break
        if left:
            return True
    return False


def _outlines(data: bytes | Raw) -> Iterator[bytes]:
    """For each piece, the brackets outside its strings, all made square."""
    in_string = False
    for piece in _pieces(data):
        marks = piece.translate(_BRACKETS, _NOT_OUTLINE).replace(b'""', b"")
        parts = marks.split(b'"')
        yield b"".join(parts[in_string::2])
        in_string ^= len(parts) % 2 == 0


def _slices(data: bytes | Raw) -> Iterator[bytes]:
    view, start = memoryview(data), 0
    while start < len(view):
        end = cut.end() if (cut := _CUT.search(view, start + _PIECE)) else len(view)
        yield bytes(view[start:end])
        start = end


def _pieces(data: bytes | Raw) -> Iterator[bytes]:
    """Cut between escapes, and spelled so that each quote left starts or ends a string."""
    for piece in _slices(data):
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"\\u005c").replace(b'\\"', b"\\u0022")
        yield piece


def unescaped(data: bytes | Raw) -> bytes:
    """UTF-8 in which each string of this JSON stands as it reads. Raises ValueError."""
    texts = (json.loads(b'"%b"' % piece.translate(_BLANKS)) for piece in _pieces(data))
    return b"".join([it.encode(errors="surrogatepass") for it in texts])


def each_string(data: bytes, change: Callable[[str], str]) -> bytes:
    """With each key and string changed. All other bytes stay."""
    changed, done = bytearray(), 0
    for found in _STRINGS.finditer(data):
        if (new := change(old := _text(found[1]))) != old:
            changed += data[done : found.start()] + wire.dumps(new)
            done = found.end()
    return bytes(changed) + data[done:]


def scalars(data: bytes) -> Iterator[str]:
    """The strings and integers among the values of JSON, which may have been cut."""
    for string, is_key, integer, fraction in map(re.Match.groups, _SCALARS.finditer(data)):
        if string and not is_key:
            yield _text(string)
        elif integer and not fraction:
            yield integer.decode()


def start(value: Raw, size: int) -> bytes:
    """At most `size` bytes, cut neither in an escape nor in a character."""
    data = bytes(memoryview(value)[:size])
    if len(value) <= size:
        return data
    if (escape := data.rfind(b"\\", -ESCAPE_BYTES)) >= 0:
        data = data[:escape].rstrip(b"\\")
    return data if data[-1:].isascii() else data.rstrip(_CONTINUATION_BYTES)[:-1]


def text(string: Raw, length: int) -> str:
    """A string decoded, or at least its first `length` characters."""
    found = _start_of_text(string, length + length // 4 + 2 * ESCAPE_BYTES)  # Enough for most.
    return found if len(found) > length else _start_of_text(string, ESCAPE_BYTES * (length + 3))


def _start_of_text(string: Raw, size: int) -> str:
    data = start(string, size)[1:]
    inside = data[:-1]  # Unless it was cut, it ends with a quote that is not escaped.
    is_closed = data.endswith(b'"') and (len(inside) - len(inside.rstrip(b"\\"))) % 2 == 0
    return _text(inside if is_closed else data)


def ends(value: Raw, size: int) -> list[bytes]:
    """About `size` bytes for `scalars`: both ends of a string, or the start of any other value."""
    view = memoryview(value)
    if bytes(view[:1]) != b'"':
        return [start(value, size)]
    last = bytes(view[len(view) - size // 2 : -1]).lstrip(b'\\"')  # It may begin in an escape.
    return [start(value, size // 2), b'"%b"' % last]


def _text(inside: bytes) -> str:
    read = inside.decode(errors="ignore")  # A cut may have split a character.
    return json.loads(f'"{read}"') if "\\" in read else read
