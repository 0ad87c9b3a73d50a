"""From TOML text to typed settings, with errors that name the place."""

import json
import re
import tomllib
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from lockgate.config.limits import FILE_DEPTH
from lockgate.config.schema import Settings
from lockgate.protocol import lazy
from lockgate.protocol.errors import ConfigError
from lockgate.protocol.wire import Json, deeper_than

T = TypeVar("T")

# tomllib's time and memory grow with the square of a dotted key's length.
_KEY_PART = r"""\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_LONG_KEY = lazy.regex(rf"{_KEY_PART}(?:{_KEY_PART}){{{FILE_DEPTH}}}")


def parse(text: str, source: str) -> Settings:
    settings = convert(document_of(text, source), Settings, source)
    for table in ("servers", "wrapped", "agents"):
        for name, owner in getattr(settings, table).items():
            for number, rule in enumerate(owner.rules, 1):
                if rule.when is not None:
                    _compile(rule.when, source, f"{_dotted((table, name))}, rule {number}: `when`")
    return settings


def _compile(when: str, source: str, place: str) -> None:
    from lockgate.config import conditions

    try:
        conditions.compiled(when)
    except conditions.Unusable as error:
        raise invalid(source, f"{place} is wrong: {error}") from None
    except ImportError:
        problem = "needs the package cel-expr-python, which is not installed for this platform"
        raise invalid(source, f"{place} {problem}") from None


def document_of(text: str, source: str, loads: Callable[[str], Any] = tomllib.loads) -> Json:
    """The plain values of a file, ours or an editor's."""
    too_deep = invalid(source, f"it is nested too deeply: the limit is {FILE_DEPTH}")
    if loads is tomllib.loads and _LONG_KEY.search(text):
        raise too_deep
    try:
        document = loads(text)
    except ValueError as error:
        raise invalid(source, str(error)) from None
    except RecursionError:
        raise too_deep from None
    if deeper_than(document, FILE_DEPTH):
        raise too_deep
    if type(document) is not dict:
        raise invalid(source, "it does not hold a JSON object")
    return document


def convert(document: Any, kind: type[T], source: str) -> T:
    """Check plain values against one of the config's tables."""
    try:
        return msgspec.convert(document, kind)
    except msgspec.ValidationError as error:
        problem = _explain(document, inspect.type_info(kind), ()) or str(error)
        raise invalid(source, problem) from None


def invalid(source: str, problem: str) -> ConfigError:
    return ConfigError("config_invalid", f"{source}: {problem}", stage="config")


def _explain(value: Any, kind: inspect.Type, path: tuple[str, ...]) -> str | None:
    """The innermost fault with its full key, which msgspec's own message leaves out."""
    if isinstance(kind, inspect.UnionType):
        return next(filter(None, (_explain(value, one, path) for one in kind.types)), None)
    if isinstance(kind, inspect.VarTupleType) and isinstance(value, list):
        items = enumerate(value, 1)
        faults = (_explain(item, kind.item_type, (*path, str(number))) for number, item in items)
        return next(filter(None, faults), None)
    if not isinstance(value, dict):
        return None
    if isinstance(kind, inspect.StructType):
        return _explain_table(value, kind, path)
    if isinstance(kind, inspect.DictType):
        pattern = getattr(kind.key_type, "pattern", None)
        for key, item in value.items():
            if pattern and not re.search(pattern, key):
                return f"{_dotted((*path, key))} is not a usable name: it must match {pattern}"
            if isinstance(kind.value_type, inspect.StrType) and not isinstance(item, str):
                return f"{_dotted((*path, key))} must be a string: put its value in quotes"
            if isinstance(kind.value_type, inspect.StructType) and not isinstance(item, dict):
                return f"{_dotted((*path, key))} must be a table"
            if problem := _explain(item, kind.value_type, (*path, key)):
                return problem
    return None


def _explain_table(
    table: dict[str, Any], kind: inspect.StructType, path: tuple[str, ...]
) -> str | None:
    import difflib

    fields = {field.name: field.type for field in kind.fields}
    for key, value in table.items():
        if key not in fields:
            (nearest,) = difflib.get_close_matches(key, fields, n=1, cutoff=0)
            return f"unknown key {_dotted((*path, key))}; the nearest known key is {nearest}"
        if problem := _explain(value, fields[key], (*path, key)):
            return problem
    try:
        msgspec.convert(table, kind.cls)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        key = place.rstrip("`").partition("[")[0]
        if choices := _choices(fields.get(key)):
            problem += f"; choose from {', '.join(map(json.dumps, choices))}"
        return f"{_dotted((*path, key) if key else path) or 'the file'}: {problem}"
    return None


def _choices(kind: inspect.Type | None) -> list[Any]:
    if isinstance(kind, inspect.UnionType):
        return [choice for one in kind.types for choice in _choices(one)]
    if isinstance(kind, inspect.VarTupleType):
        return _choices(kind.item_type)
    return list(kind.values) if isinstance(kind, inspect.LiteralType) else []


def _dotted(path: tuple[str, ...]) -> str:
    return ".".join(key if re.fullmatch(r"[\w-]+", key) else json.dumps(key) for key in path)
