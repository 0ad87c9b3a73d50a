"""JSON on the wire.

Values stay plain, so unknown fields and integers of any size pass through. A number that a float
would change keeps its text. msgspec does the usual work. The standard `json` does what it refuses,
such as the lone surrogates that JavaScript servers send, and words the errors.
"""

import codecs
import json
import marshal
import math
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from lockgate.protocol import lazy
from lockgate.protocol.errors import PARSE_ERROR, RpcError

Json = dict[str, Any]
Trace = Callable[[str, Any], None]  # Called with a direction and a message.


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number


class Number(float):
    """A number that a float would spell differently, such as 1.50 or 12345678901234567.89."""

    __slots__ = ("text",)
    text: str


def _number(text: str) -> float:
    number = _finite(text)
    if repr(number) == text and "e" not in text:  # msgspec spells exponents in its own way.
        return number
    written = Number(number)
    written.text = text
    return written


def _integer(text: str) -> float:
    return _number(text) if text == "-0" else int(text)


def _as_written(value: object) -> msgspec.Raw:
    if type(value) is not Number:
        raise TypeError(f"{type(value).__name__} is not JSON")
    return msgspec.Raw(value.text)


_UTF8_PIECE = 32 * 1024  # All at once would take memory, and hold the interpreter for long.
_NOT_ASCII = lazy.regex(r"[^\x00-~]+")
_NEGATIVE_ZERO = lazy.regex(r"-0(?![0-9.eE])")
_NEGATIVE_ZERO_VALUE = lazy.regex(rb"-0(?![^\s,\]}])")  # Not the one in an id or a name.
_parse = msgspec.json.Decoder(float_hook=_number).decode
_write = msgspec.json.Encoder(enc_hook=_as_written).encode
_decode = json.JSONDecoder(parse_float=_finite, parse_constant=_finite).decode
_decode_exact = json.JSONDecoder(parse_float=_number, parse_constant=_finite).decode
_decode_zeros = json.JSONDecoder(
    parse_float=_number, parse_int=_integer, parse_constant=_finite
).decode
_encode = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, check_circular=False, separators=(",", ":")
).encode


def loads(data: bytes | bytearray, max_depth: int, *, exact: bool = False) -> Any:
    """Parse untrusted bytes, or raise a parse error that names the cause. A BOM is skipped.
    With `exact`, which is for all that is passed on, `dumps` gives each number back as written."""
    try:
        value = _loads_exact(data) if exact else _decode(_source(data))
    except RecursionError:
        raise _too_deep(max_depth) from None
    except ValueError as error:
        raise RpcError(PARSE_ERROR, f"Not valid JSON: {error}") from None
    # Counting brackets is nearly free, and spares most messages the walk.
    many = len(data) > 2 * max_depth and data.count(b"{") + data.count(b"[") > max_depth
    if many and deeper_than(value, max_depth):
        raise _too_deep(max_depth)
    return value


def _loads_exact(data: bytes | bytearray) -> Any:
    try:
        if not _NEGATIVE_ZERO_VALUE.search(data):  # msgspec would make it 0.
            return _parse(data)
    except (ValueError, msgspec.DecodeError):
        pass
    return restore(_source(data))


def _source(data: bytes | bytearray) -> str:
    return data.removeprefix(codecs.BOM_UTF8).decode(errors="replace")


def restore(data: bytes | str) -> Any:
    """Parse what `dumps` wrote, with its numbers as they were. Raises ValueError."""
    source = data if isinstance(data, str) else data.decode()
    return (_decode_zeros if _NEGATIVE_ZERO.search(source) else _decode_exact)(source)


def require_utf8(data: bytes | bytearray) -> None:
    """For a request: `loads` would put U+FFFD in its arguments, and a tool would write that."""
    if data.isascii():
        return
    view, done = memoryview(data), 0
    try:
        while done < len(view):
            end = done + _UTF8_PIECE
            done += codecs.utf_8_decode(view[done:end], None, end >= len(view))[1]
    except UnicodeDecodeError as error:
        problem = f"The request is not UTF-8, at byte {done + error.start}"
        raise RpcError(PARSE_ERROR, problem) from None


def encode(message: Any) -> bytes:
    """As `dumps`, and faster, for what is known to be JSON: it would not refuse NaN or a set."""
    try:
        return _write(message)
    except (UnicodeEncodeError, TypeError):
        try:
            return dumps(message)
        except TypeError:  # It has raw JSON too.
            return _spell(message, ",", ":", "", "", False).encode(errors="backslashreplace")


def dumps(value: Any) -> bytes:
    spelled = _encode(value) if _is_plain(value) else _spell(value, ",", ":", "", "", False)
    # backslashreplace spells a lone surrogate as \udXXX, which is also its JSON escape.
    return spelled.encode(errors="backslashreplace")


def show(value: Any, *, indent: int | None = None, sort_keys: bool = False) -> str:
    """As `json.dumps` with `ensure_ascii=False`, but with each number as it was written."""
    if _is_plain(value):
        return json.dumps(value, ensure_ascii=False, indent=indent, sort_keys=sort_keys)
    if indent is None:
        return _spell(value, ", ", ": ", "", "", sort_keys)
    return _spell(value, ",", ": ", "\n", " " * indent, sort_keys)


def ascii_only(shown: str) -> str:
    """JSON text with the escapes that `ensure_ascii` would have written."""
    return _NOT_ASCII.sub(lambda match: json.dumps(match[0])[1:-1], shown)


def plain(value: Any) -> Any:
    """With a float for each Number, for code that takes no subclass."""
    return value if _is_plain(value) else json.loads(_encode(value))


def builtins(record: Any) -> Any:
    """A record as JSON values, with its Numbers kept."""
    return msgspec.to_builtins(record, str_keys=True, builtin_types=(Number,))


def _is_plain(value: Any) -> bool:
    """`json` has no hook for floats. marshal refuses any subclass, and is the fastest walk."""
    try:
        marshal.dumps(value)
    except ValueError:
        return False
    return True


def _spell(value: Any, comma: str, colon: str, line: str, step: str, sort: bool) -> str:
    if type(value) is Number:
        return value.text
    if type(value) is msgspec.Raw:
        return bytes(value).decode()
    if not (value and isinstance(value, dict | list | tuple)):
        return _encode(value)
    inner = line + step
    if isinstance(value, dict):
        brackets = "{}"
        parts = [
            _encode(key if isinstance(key, str) else _encode(key))
            + colon
            + _spell(value[key], comma, colon, inner, step, sort)
            for key in (sorted(value) if sort else value)
        ]
    else:
        brackets = "[]"
        parts = [_spell(child, comma, colon, inner, step, sort) for child in value]
    return brackets[0] + inner + (comma + inner).join(parts) + line + brackets[1]


def text(value: Any) -> str:
    """Compact JSON as a string that any encoder accepts."""
    return dumps(value).decode()


def as_object(value: Any) -> Json:
    """An untrusted value if it is an object, and otherwise an empty one."""
    return value if type(value) is dict else {}


def as_list(value: Any) -> list[Any]:
    return value if type(value) is list else []


def objects(value: Any) -> list[Json]:
    """The objects in an untrusted list."""
    return [item for item in as_list(value) if type(item) is dict]


def at(value: Any, path: Iterable[str]) -> Any:
    """What nested objects hold at `path`, or None."""
    for key in path:
        value = value.get(key) if type(value) is dict else None
    return value


def _too_deep(limit: int) -> RpcError:
    return RpcError(PARSE_ERROR, f"JSON is nested deeper than the limit of {limit}")


def deeper_than(value: Any, limit: int) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(limit):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return False
    return True
