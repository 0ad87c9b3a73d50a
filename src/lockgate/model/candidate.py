"""A server that discovery found: where it is and who said so. Nothing has run."""

import re
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct, structs

from lockgate.model.entry import Entry
from lockgate.protocol import lazy
from lockgate.protocol.errors import ConfigError

Vector = Literal["config", "registry", "well_known", "paste"]
VECTORS: tuple[Vector, ...] = ("config", "registry", "well_known", "paste")  # By priority.

_INPUT = lazy.regex(r"\$\$\{|\$\{input:([\w.-]+)\}")  # The first branch skips an escape.


class Source(Struct, frozen=True, omit_defaults=True):
    vector: Vector
    place: str  # A file's path or a document's URL.
    name: str = ""  # The server's name, as spelled there.
    editor: str | None = None
    project: str | None = None  # The folder that the entry is limited to.


class Input(Struct, frozen=True, omit_defaults=True):
    """A value that only the user can supply."""

    name: str
    description: str = ""
    required: bool = True
    secret: bool = False
    default: str | None = None  # A template.
    choices: tuple[str, ...] = ()
    switch: str | None = None  # A flag without a value, which the answer "true" turns on.


class Claims(Struct, frozen=True, omit_defaults=True):
    """What a manifest says that a handshake can contradict. Empty means that it does not say."""

    name: str = ""
    version: str = ""
    protocol_versions: tuple[str, ...] = ()
    capabilities: dict[str, bool] = {}
    tools: tuple[str, ...] | None = None


class Checksum(Struct, frozen=True):
    """What a listing says of its package's file. It must be checked before the server is added."""

    package: str  # With its version, as its package manager takes it.
    sha256: str
    options: tuple[str, ...] = ()  # Those that name its index.


class Candidate(Struct, frozen=True, kw_only=True):
    name: str
    sources: tuple[Source, ...]
    # The entry with a `${input:NAME}` for each input; None when `problem` says why there is none.
    form: Entry | None = None
    problem: str | None = None
    inputs: tuple[Input, ...] = ()
    flagged: frozenset[int] = frozenset()  # Arguments that take the flag before them along.
    enabled: bool = True
    via: str = ""  # "remote", or a package's type.
    description: str = ""
    version: str = ""
    notes: tuple[str, ...] = ()
    claims: Claims = Claims()
    checksum: Checksum | None = None

    @property
    def missing(self) -> tuple[Input, ...]:
        """The inputs without which it cannot run."""
        return tuple(one for one in self.inputs if one.required and one.default is None)

    def entry(self, answers: Mapping[str, str] | None = None) -> Entry:
        """The form filled in with these templates, else the defaults. An argument, variable or
        header that waits for an optional input is left out; a required one keeps its place."""
        form = self.form
        if form is None:
            raise ConfigError("not_addable", f"{self.name}: {self.problem}", stage="locate")
        values = {one.name: one.default for one in self.inputs if one.default is not None}
        values |= answers or {}
        for one in self.inputs:
            if one.switch and values.pop(one.name, "").lower() == "true":
                values[one.name] = one.switch
        absent = {one.name for one in self.inputs if not one.required} - values.keys()

        def wanted(template: str) -> bool:
            return absent.isdisjoint(inputs_in(template))

        def fill(template: str) -> str:
            return _fill(template, dict.fromkeys(absent, "") | values)

        dropped = {index for index, arg in enumerate(form.args) if not wanted(arg)}
        dropped |= {index - 1 for index in dropped & self.flagged}
        return structs.replace(
            form,
            command=form.command and fill(form.command),
            args=tuple(fill(arg) for index, arg in enumerate(form.args) if index not in dropped),
            env={name: fill(value) for name, value in form.env.items() if wanted(value)},
            env_file=form.env_file and fill(form.env_file),
            cwd=form.cwd and fill(form.cwd),
            url=form.url and (fill(form.url) or form.url),
            headers={name: fill(value) for name, value in form.headers.items() if wanted(value)},
        )


def input_name(text: str) -> str:
    """A name that is safe inside a placeholder, whoever chose the text."""
    return re.sub(r"[^\w.-]+", "_", text.lstrip("-")) or "value"


def placeholder(name: str) -> str:
    return f"${{input:{name}}}"


def inputs_in(template: str) -> list[str]:
    return [name for name in _INPUT.findall(template) if name]


def _fill(template: str, values: Mapping[str, str]) -> str:
    def value(match: re.Match[str]) -> str:
        text = values.get(match[1], match[0])
        # Two harmless halves must not join into a variable: "$" and then "{HOME}".
        if text.endswith("$") and template.startswith(("{", "$"), match.end()):
            problem = f"The input {match[1]} cannot end in a dollar sign"
            raise ConfigError("input_invalid", problem, stage="locate")
        return text

    return _INPUT.sub(value, template)
