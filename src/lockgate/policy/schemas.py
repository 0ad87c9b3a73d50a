"""Tools' JSON Schemas: which tools are fit to list, and which arguments are fit to send.

Each tool is judged alone. No `$ref` is fetched or inlined, and no message quotes a value, since
messages reach the audit log.
"""

import copy
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from lockgate.protocol import headers
from lockgate.protocol.wire import Json

if TYPE_CHECKING:
    from jsonschema_rs import ValidationError, Validator

_MESSAGE_LENGTH = 400
_TYPE_NAMES = {str: "a string", dict: "an object", list: "an array", bool: "true or false"}
# One field of the wrong type makes the official clients reject the whole list.
_TOOL_FIELDS = {
    "title": str,
    "description": str,
    "outputSchema": dict,
    "annotations": dict,
    "execution": dict,
    "icons": list,
    "_meta": dict,
}
_ANNOTATION_FIELDS = {
    "title": str,
    "readOnlyHint": bool,
    "destructiveHint": bool,
    "idempotentHint": bool,
    "openWorldHint": bool,
}


def broken(tool: Json) -> str | None:
    """Why this tool must be withheld, if it must."""
    if type(tool.get("name")) is not str or not tool["name"]:
        return "it has no name"
    problem = _mistyped(tool, _TOOL_FIELDS)
    if problem := problem or _mistyped(tool.get("annotations") or {}, _ANNOTATION_FIELDS):
        return problem
    for icon in tool.get("icons") or ():
        if type(icon) is not dict or type(icon.get("src")) is not str:
            return "one of its icons has no src"
    schema = tool.get("inputSchema")
    if type(schema) is not dict:
        return "it has no inputSchema"
    if schema.get("type") != "object":
        return 'its inputSchema lacks "type": "object"'
    for field in ("inputSchema", "outputSchema"):
        if tool.get(field) is not None and (problem := _invalid(tool[field])):
            return f"its {field} is invalid: {problem}"
    try:
        headers.declared(schema)
    except ValueError as error:
        return str(error)[:_MESSAGE_LENGTH]
    return None


def checker(schema: Json) -> Callable[[Any], str | None]:
    """A function that puts a value's fault in words. A broken schema accepts nothing."""
    try:
        validator = _compile(schema)
    except ValueError as error:
        problem = f"the schema is invalid: {_describe(error)}"
        return lambda _: problem

    def check(value: Any) -> str | None:
        try:
            return None if validator.is_valid(value) else _fault(validator, value)
        except UnicodeEncodeError:
            return _fault(validator, json.loads(_encodable(value)))

    return check


def _mistyped(fields: Json, types: Mapping[str, type]) -> str | None:
    for name, expected in types.items():
        if fields.get(name) is not None and type(fields[name]) is not expected:
            return f"its {name} is not {_TYPE_NAMES[expected]}"
    return None


def _invalid(schema: Json) -> str | None:
    try:
        _compile(schema)
    except ValueError as error:
        return _describe(error)
    return None


def _compile(schema: Json) -> "Validator":
    from jsonschema_rs import validator_for

    plain = json.loads(_encodable(schema), object_hook=_without_foreign_pattern)
    return validator_for(plain, offline=True, validate_formats=False, mask="the value")


def _without_foreign_pattern(schema: Json) -> Json:
    r"""Servers write patterns in their own language's dialect, such as [\w-.]. One that the
    validator cannot read is left for the server to enforce."""
    if type(schema.get("pattern")) is str:
        from jsonschema_rs import validator_for

        try:
            validator_for({"pattern": schema["pattern"]})
        except ValueError:
            del schema["pattern"]
    return schema


def _encodable(value: Any) -> bytes:
    """JSON with `?` for each half of an emoji, which the validator cannot take."""
    return json.dumps(value, ensure_ascii=False).encode(errors="replace")


def _fault(validator: "Validator", value: Any) -> str | None:
    try:
        if _holds_null(value):
            # Models fill optional properties with null. A required one is missed once it is gone.
            value = _without(value, set(_refused_nulls(validator.iter_errors(value))))
        validator.validate(value)
    except UnicodeEncodeError:
        raise
    except ValueError as error:
        return _describe(error)
    return None


def _holds_null(value: Any) -> bool:
    if type(value) is dict:
        return any(child is None or _holds_null(child) for child in value.values())
    return type(value) is list and any(map(_holds_null, value))


def _refused_nulls(errors: Iterable["ValidationError"]) -> Iterator[tuple[str | int, ...]]:
    """The paths of declared properties whose null the schema refused."""
    for error in errors:
        path = error.instance_path
        if error.instance is not None:
            for branch in getattr(error.kind, "context", ()):  # Those of anyOf and oneOf.
                yield from _refused_nulls(branch)
        elif path and ("properties", str(path[-1])) in pairwise(map(str, error.evaluation_path)):
            yield tuple(path)


def _without(value: Any, paths: Iterable[tuple[str | int, ...]]) -> Any:
    value = copy.deepcopy(value)
    for *parents, name in paths:
        parent = value
        for step in parents:
            parent = parent[step if type(parent) is list else str(step)]
        if type(parent) is dict:
            del parent[str(name)]
    return value


def _meant(error: ValueError) -> ValueError:
    """For an optional value, written as "this or null", the fault against "this"."""
    branches = getattr(getattr(error, "kind", None), "context", ())
    faults = [it[0] for it in branches if it and not it[0].message.endswith('of type "null"')]
    return _meant(faults[0]) if len(branches) == 2 and len(faults) == 1 and all(branches) else error


def _describe(error: ValueError) -> str:
    error = _meant(error)
    message = getattr(error, "message", None) or str(error)
    place = ".".join(map(str, getattr(error, "instance_path", ())))
    return (f"{place}: {message}" if place else message)[:_MESSAGE_LENGTH]
