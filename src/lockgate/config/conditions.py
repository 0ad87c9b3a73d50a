"""A rule's `when`: an expression in CEL, compiled once. The library is imported only then.

A condition must see what the server will see, so it refuses what the two could read differently:

1. A value of another type than it is compared with. In CEL "900" == 900 is false, and no error.
2. A name that differs only in case from one that it reads. Go's decoder takes the two for one.
3. Text with a NUL, at which the library cuts it.
4. A null that it does not provide for. A server may take that for its default value.
"""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from lockgate.config.limits import RULE_CHARACTERS, RULE_COST, RULE_TURNS, RULE_VALUES
from lockgate.protocol import lazy
from lockgate.protocol.wire import Json, at

if TYPE_CHECKING:
    from cel_expr_python import cel

# `args`, and the fields selected from it. A name that is called, as in `.size()`, is no field.
_PATH = lazy.regex(r"\bargs\b((?:\.[A-Za-z_]\w*+(?!\s*+(?:\(|//)))*+)", re.ASCII)
_FIELD = lazy.regex(r"""(?:(?<!\bcaller)\.\s*+|\[\s*+["'])([\w-]++)(?!\s*+\()""")
_LOOP = lazy.regex(r"\b(?:all|exists|exists_one|map|filter)\s*+(?:\(|//)")
_PATTERN = lazy.regex(r"""\.matches\(\s*+(r?"(?:[^"\\]|\\.)*+"|r?'(?:[^'\\]|\\.)*+')\s*+\)""")
_STATUS = lazy.regex(r"^[A-Z_]+: (?:ERROR: <input>:)?| \[[A-Z_]+\]$| \(in container ''\)")
_KINDS = {
    "int": "a number",
    "double": "a number",
    "string": "a string",
    "bool": "true or false",
    "list<dyn>": "a list",
    "map<string,dyn>": "an object",
}
_KIND_OF = {
    int: "a number",
    float: "a number",
    str: "a string",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}
_VARIABLES = {
    "args": "map<string,dyn>",
    "caller.user": "string",
    "caller.groups": "list<string>",
    "caller.agent": "string",
    "server": "string",
    "tool": "string",
}


class Unusable(Exception):
    """A condition does not compile, or cannot be evaluated for these arguments."""


class Condition:
    def __init__(self, text: str) -> None:
        if len(text) > RULE_CHARACTERS:
            raise Unusable(f"it is longer than {RULE_CHARACTERS} characters")
        self._program = _compile(text)
        if self._program.return_type().name() not in ("BOOL", "DYN"):
            raise Unusable("it must be true or false")
        for pattern in _PATTERN.findall(text):
            _run(_compile(f"''.matches({pattern})"), {})
        paths = {tuple(found.split(".")[1:]) for found in _PATH.findall(text)}
        # The arguments that it reads. None: it may read any.
        self.reads = None if () in paths else {path[0] for path in paths}
        self._kinds = {path: _kinds(text, path) for path in paths if path}
        self._fields = set(_FIELD.findall(text))
        self._folded = {word.casefold() for word in self._fields}
        self._loops = len(_LOOP.findall(text))
        self._expects_null = bool(re.search(r"\bnull\b", text))

    def read_by_it(self, arguments: Json) -> Json:
        reads = self.reads
        return {name: it for name, it in arguments.items() if reads is None or name in reads}

    def holds(self, arguments: Json, context: Mapping[str, Any]) -> bool:
        """`context` has every variable but `args`. Raises Unusable."""
        self._check_names(arguments)
        size = _Size()
        given = self._plain(self.read_by_it(arguments), size)
        if size.bytes * min(max(size.longest, 1) ** self._loops, RULE_TURNS) > RULE_COST:
            raise Unusable("the arguments are too large for it")
        for path, kinds in self._kinds.items():
            kind = _KIND_OF.get(type(at(given, path)))
            if kind and kinds and kind not in kinds:
                raise Unusable(f"{'.'.join(path)} must be {' or '.join(kinds)}, and is {kind}")
        if type(result := _run(self._program, {**context, "args": given})) is not bool:
            raise Unusable("it is neither true nor false")
        if not self._expects_null and (present := _without_nulls(given)) != given:
            _run(self._program, {**context, "args": present})  # It fails if it needs one of them.
        return result

    def _check_names(self, values: Json) -> None:
        for name in values:
            if name not in self._fields and name.casefold() in self._folded:
                raise Unusable(f"the name {name} differs only in case from one that it reads")

    def _plain(self, value: Any, size: "_Size") -> Any:
        """As the library can take it."""
        size.add(value)
        if isinstance(value, str):
            if "\0" in value or not (value.isascii() or _is_unicode(value)):
                raise Unusable("an argument holds a NUL, or half of a character")
            return value
        if isinstance(value, dict):
            self._check_names(value)
            return {self._plain(name, size): self._plain(it, size) for name, it in value.items()}
        if isinstance(value, list | tuple):
            return [self._plain(it, size) for it in value]
        return float(value) if isinstance(value, float) else value


class _Size:
    """Counts a value as it is copied, and stops the copying of one that is too large."""

    bytes = values = longest = 0

    def add(self, value: Any) -> None:
        self.bytes += len(value) + 8 if isinstance(value, str) else 8
        if isinstance(value, dict | list | tuple):
            self.longest = max(self.longest, len(value))
        self.values += 1
        if self.values > RULE_VALUES:
            raise Unusable("the arguments are too large for it")


@functools.lru_cache(maxsize=4096)
def compiled(text: str) -> Condition:
    """Raises Unusable, or ImportError on a platform that the library is not built for."""
    return Condition(text)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(it) for name, it in value.items() if it is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _kinds(text: str, path: tuple[str, ...]) -> list[str]:
    """The kinds of value at this path for which the expression passes CEL's type check."""

    def fitting() -> Iterator[str]:
        for signature, kind in _KINDS.items():
            try:
                _compile(text, (".".join(("args", *path)), signature))
            except Unusable:
                continue
            yield kind

    return list(dict.fromkeys(fitting()))


def _compile(text: str, *more: tuple[str, str]) -> "cel.Expression":
    try:
        return _environment(*more).compile(text)
    except RuntimeError as error:
        raise _unusable(str(error)) from None


@functools.lru_cache(maxsize=16)
def _environment(*more: tuple[str, str]) -> "cel.Env":
    from cel_expr_python import cel
    from cel_expr_python.ext.ext_strings import ExtStrings

    variables = {name: cel.Type(it) for name, it in (*_VARIABLES.items(), *more)}
    return cel.NewEnv(variables=variables, extensions=[ExtStrings()])


def _run(program: "cel.Expression", variables: Mapping[str, Any]) -> object:
    try:
        result = program.eval(data=variables)
    except RuntimeError as error:
        raise _unusable(str(error)) from None
    if result.type().name() == "ERROR":
        raise _unusable(result.value())
    return result.plain_value()


def _unusable(status: str) -> Unusable:
    return Unusable(_STATUS.sub("", status.partition("\n")[0])[:200])


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeError:
        return False
    return True
