"""JSON as it travels.

Values stay plain, so unknown fields and 64-bit integers pass through. The standard `json` is used
because JavaScript servers send lone surrogates, which stricter parsers refuse.
"""

import codecs
import json
import math
from collections.abc import Callable, Iterable
from typing import Any

from lockgate.protocol.errors import PARSE_ERROR, RpcError

Json = dict[str, Any]
Trace = Callable[[str, Any], None]  # Hears of each message, and which way it went.


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number


_decode = json.JSONDecoder(parse_float=_finite, parse_constant=_finite).decode
_encode = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, check_circular=False, separators=(",", ":")
).encode


def loads(data: bytes | bytearray, max_depth: int) -> Any:
    """Parse untrusted bytes, or raise a parse error that names the cause. A BOM is skipped."""
    try:
        value = _decode(data.removeprefix(codecs.BOM_UTF8).decode(errors="replace"))
    except RecursionError:
        raise _too_deep(max_depth) from None
    except ValueError as error:
        raise RpcError(PARSE_ERROR, f"Not valid JSON: {error}") from None
    # Counting brackets is nearly free, and spares most messages the walk.
    if data.count(b"{") + data.count(b"[") > max_depth and deeper_than(value, max_depth):
        raise _too_deep(max_depth)
    return value


def dumps(value: Any) -> bytes:
    # backslashreplace spells a lone surrogate as \udXXX, which is also its JSON escape.
    return _encode(value).encode(errors="backslashreplace")


def text(value: Any) -> str:
    """Compact JSON as a string that any encoder accepts."""
    return dumps(value).decode()


def as_object(value: Any) -> Json:
    """An untrusted value if it is an object, and otherwise an empty one."""
    return value if type(value) is dict else {}


def as_list(value: Any) -> list[Any]:
    return value if type(value) is list else []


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
