"""The HTTP headers that mirror a request's body (Streamable HTTP, "Request Metadata")."""

import base64
import re
from collections.abc import Iterator, Mapping
from typing import Any

from lockgate.protocol import lazy
from lockgate.protocol.errors import HEADER_MISMATCH, RpcError
from lockgate.protocol.wire import Json, at

# Each mirrored argument of a tool: its header's name, and its path in the arguments.
ParamHeaders = tuple[tuple[str, tuple[str, ...]], ...]

HEADER_NAME = lazy.regex(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")  # RFC 9110, section 5.1.

_NAME_FIELD = {
    "tools/call": "name",
    "prompts/get": "name",
    "resources/read": "uri",
    "tasks/get": "taskId",
    "tasks/update": "taskId",
    "tasks/cancel": "taskId",
}
_PLAIN = lazy.regex(r"(?:[!-~](?:[ -~]*[!-~])?)?")
_PREFIX, _SUFFIX = "=?base64?", "?="
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_INSTANCES = ("const", "default", "enum", "examples")


def encode(value: str) -> str:
    if _is_plain(value):
        return value
    return _PREFIX + base64.b64encode(value.encode(errors="surrogatepass")).decode() + _SUFFIX


def _is_plain(value: str) -> bool:
    if value.isascii() and value.isidentifier():  # As most names are.
        return True
    encoded = value.startswith(_PREFIX) and value.endswith(_SUFFIX)
    return not encoded and _PLAIN.fullmatch(value) is not None


def decode(value: str) -> str:
    """Raises ValueError for characters or Base64 that a header may not hold."""
    if value.startswith(_PREFIX) and value.endswith(_SUFFIX):
        payload = value[len(_PREFIX) : -len(_SUFFIX)]
        return base64.b64decode(payload, validate=True).decode(errors="surrogatepass")
    if not (value.isascii() and value.replace("\t", " ").isprintable()):
        raise ValueError("it holds characters outside printable ASCII")
    return value


def standard(version: str, method: str, params: Json) -> dict[str, str]:
    """The headers that every modern request carries."""
    headers = {"MCP-Protocol-Version": version, "Mcp-Method": method}
    if type(name := params.get(_NAME_FIELD.get(method, ""))) is str:
        headers["Mcp-Name"] = encode(name)
    return headers


def declared(input_schema: Json) -> ParamHeaders:
    """A tool's `x-mcp-header` annotations. Raises ValueError when they make the tool invalid."""
    found: dict[str, tuple[str, tuple[str, ...]]] = {}
    for schema, path in _annotated(input_schema, ()):
        name = schema["x-mcp-header"]
        if not path:
            raise ValueError("x-mcp-header is on something other than a plain property")
        if type(name) is not str or not HEADER_NAME.fullmatch(name):
            raise ValueError(f"x-mcp-header {name!r} is not a header name")
        if name.lower() in found:
            raise ValueError(f"x-mcp-header {name!r} is used twice")
        types = schema.get("type")
        for kind in [t for t in types if t != "null"] if type(types) is list else [types]:
            if kind not in ("string", "integer", "boolean"):
                raise ValueError(f"x-mcp-header {name!r} is not on a string, integer or boolean")
        found[name.lower()] = (f"Mcp-Param-{name}", path)
    return tuple(found.values())


def mirror(params: ParamHeaders, arguments: Json) -> dict[str, str]:
    values = ((name, at(arguments, path)) for name, path in params)
    return {name: encode(_spell(value)) for name, value in values if value is not None}


def check_standard(headers: Mapping[str, str], version: str, method: str, params: Json) -> None:
    """Refuse a request whose headers (named in lower case) disagree with its body."""
    if (sent := headers.get("mcp-protocol-version")) != version:
        raise _mismatch("mcp-protocol-version", sent)
    if (sent := headers.get("mcp-method")) != method:
        raise _mismatch("mcp-method", sent)
    target = params.get(_NAME_FIELD.get(method, ""))
    if type(target) is str and not (headers.get("mcp-name") == target and _is_plain(target)):
        _check(headers, "mcp-name", target)


def check_params(headers: Mapping[str, str], params: ParamHeaders, arguments: Json) -> None:
    for name, path in params:
        _check(headers, name.lower(), at(arguments, path))


def _check(headers: Mapping[str, str], name: str, value: Any) -> None:
    sent = headers.get(name)
    if sent is None and value is None:
        return
    if sent is None or value is None:
        raise _mismatch(name, sent)
    try:
        decoded = decode(sent)
    except ValueError as error:
        raise RpcError(HEADER_MISMATCH, f"The {name} header is malformed: {error}") from None
    if type(value) is int or isinstance(value, float):
        decoded = re.sub(r"\A(-?[0-9]+)\.0+\Z", r"\1", decoded)  # 42.0 and 42 are equal.
    if decoded != _spell(value):
        raise _mismatch(name, sent)


def _mismatch(name: str, sent: str | None) -> RpcError:
    problem = "is missing" if sent is None else "does not match the request's body"
    return RpcError(HEADER_MISMATCH, f"The {name} header {problem}")


def _spell(value: Any) -> str:
    if type(value) is bool:
        return "true" if value else "false"
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _annotated(
    schema: Any, path: tuple[str, ...] | None
) -> Iterator[tuple[Json, tuple[str, ...] | None]]:
    """Each annotated subschema with its path, which is None unless only `properties` lead there."""
    if type(schema) is list:
        for item in schema:
            yield from _annotated(item, None)
    elif type(schema) is dict:
        if "x-mcp-header" in schema:
            yield schema, path
        for keyword, value in schema.items():
            if keyword in _NAMED_SCHEMAS and type(value) is dict:
                for name, child in value.items():
                    plain = keyword == "properties" and path is not None
                    yield from _annotated(child, (*(path or ()), name) if plain else None)
            elif keyword not in _INSTANCES:
                yield from _annotated(value, None)
