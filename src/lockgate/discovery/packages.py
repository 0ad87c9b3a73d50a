"""From server.json and Server Card entries to URLs and command lines.

Invariants:
- Every piece of the publisher's text is escaped, so it can never read the user's variables.
- The program comes from the package's type, never from its `runtimeHint`.
- The runner is given the listed package at an exact version, or there is no command at all.
"""

import re
from collections.abc import Iterable, Mapping

from msgspec import UNSET, Struct, structs

from lockgate.config.limits import LINE_CHARACTERS, LISTING_WAYS
from lockgate.config.variables import escape, looks_secret
from lockgate.discovery.claims import claims_of
from lockgate.discovery.official import (
    About,
    Named,
    Package,
    Pair,
    Positional,
    Remote,
    ServerJson,
    Stdio,
    Template,
    Value,
    check,
    malformed,
)
from lockgate.model.candidate import Candidate, Input, Source, input_name, inputs_in, placeholder
from lockgate.model.entry import Entry
from lockgate.protocol.headers import HEADER_NAME
from lockgate.protocol.wire import Json

Words = tuple[str, ...]  # One argument: a value, a flag, or a flag and its value.


class _Runner(Struct, frozen=True):
    command: Words
    name: str  # What a package's name looks like.
    version: str  # What an exact version looks like.
    at: str = "@"
    options: Words = ()  # Its own flags. Publishers often list the server's among them.
    package_options: Words = ()  # Flags that name the package, when the program's name differs.
    index_option: str = ""
    index_path: str = ""


_RUNNERS = {
    "npm": _Runner(
        ("npx", "-y"),
        name=r"(@[\w.-]+/)?\w[\w.-]*",
        version=r"v?\d+\.\d+\.\d+([-+][\w.+-]+)?",
        options=("-q", "--quiet", "--node-options", "--prefer-online", "--prefer-offline"),
        package_options=("-p", "--package"),
        index_option="--registry",
    ),
    "pypi": _Runner(
        ("uvx",),
        name=r"\w[\w.-]*(\[[\w,.-]+\])?",
        version=r"v?\d[\w.!+-]*",
        at="==",
        options=("-p", "--python", "-q", "--quiet", "--with", "--isolated", "--prerelease"),
        package_options=("--from",),
        index_option="--default-index",
        index_path="/simple",
    ),
    "nuget": _Runner(
        ("dnx",),
        name=r"\w[\w.-]*",
        version=r"\d[\w.+-]*",
        options=("--prerelease", "--allow-roll-forward", "--verbosity"),
        index_option="--source",
        index_path="/v3/index.json",
    ),
}
_DOCKER = ("docker", "run", "-i", "--rm")
_IMAGE = re.compile(r"(\w[\w.-]*(?::\d+)?/)?\w[\w./-]*(?P<tag>:\w[\w.-]*)?(?P<digest>@\w+:\w+)?")
_VARIABLE = re.compile(r"\{([^{}]+)\}")


def from_server_json(document: Json, source: Source, *, public: bool = False) -> list[Candidate]:
    """One candidate for each remote and then each package. `public`: its registry admits only
    packages from the default indexes, so the user's own mirror settings can stand."""
    server = check(document, ServerJson, source.place)
    check_ways(len(server.remotes) + len(server.packages), source.place)
    found = [with_remote(about(server, source), remote) for remote in server.remotes]
    found += (_from_package(server, package, source, public) for package in server.packages)
    found = found or [about(server, source, problem="it lists no remote and no package")]
    # A package has a version of its own, so the listing's says nothing about its handshake.
    claims = claims_of(document)
    return [structs.replace(one, claims=claims) if one.via == "remote" else one for one in found]


def check_ways(count: int, place: str) -> None:
    if count > LISTING_WAYS:
        raise malformed(place, f"`remotes` and `packages` exceed the limit of {LISTING_WAYS}")


def about(server: About, source: Source, via: str = "", problem: str | None = None) -> Candidate:
    return Candidate(
        name=server.name,
        sources=(structs.replace(source, name=server.name),),
        description=server.description,
        version=server.version,
        via=via,
        problem=problem,
    )


def with_remote(found: Candidate, remote: Remote) -> Candidate:
    form = _Form()
    try:
        if bad := [one.name for one in remote.headers if not HEADER_NAME.fullmatch(one.name)]:
            raise ValueError(f"{bad[0]!r} is not a header's name")
        # An optional variable can be left out of a path or a query, but not out of the host.
        in_host = set(_VARIABLE.findall(remote.url.split("://", 1)[-1].partition("/")[0]))
        variables = {
            name: structs.replace(value, is_required=True) if name in in_host else value
            for name, value in remote.variables.items()
        }
        entry = Entry(
            url=form.substitute(remote.url, variables),
            transport="sse" if remote.type == "sse" else "http",
            headers=form.table(remote.headers),
        )
    except ValueError as error:
        return structs.replace(found, via="remote", problem=str(error))
    return structs.replace(found, via="remote", form=entry, inputs=form.inputs)


def _from_package(server: About, package: Package, source: Source, public: bool) -> Candidate:
    found, form = about(server, source, package.registry_type), _Form()
    try:
        if package.registry_type not in (*_RUNNERS, "oci"):
            raise ValueError(f"Lockgate cannot run a package of type {package.registry_type!r}")
        if not isinstance(package.transport, Stdio):
            raise ValueError(f"it listens on a port: start it, and add {package.transport.url}")
        env = form.table(package.environment_variables)
        before = [form.words(argument) for argument in package.runtime_arguments]
        after = [form.words(argument) for argument in package.package_arguments]
        if package.registry_type == "oci":
            line = _docker(package, before, env) + after
        else:
            line = _run(package, before, after, public)
    except ValueError as error:
        return structs.replace(found, problem=str(error))
    words: list[str] = []
    flagged = set()
    for argument in line:
        words += argument
        if len(argument) == 2:
            flagged.add(len(words) - 2)  # Counted without the program.
    entry = Entry(command=words[0], args=tuple(words[1:]), env=env)
    return structs.replace(found, form=entry, inputs=form.inputs, flagged=frozenset(flagged))


def _run(package: Package, before: list[Words], after: list[Words], public: bool) -> list[Words]:
    runner = _RUNNERS[package.registry_type]
    if not re.fullmatch(runner.name, package.identifier):
        raise ValueError(f"its `identifier`, {package.identifier!r}, is not a package's name")
    if not re.fullmatch(runner.version, package.version):
        raise ValueError(f"its `version`, {package.version!r}, is not an exact version")
    line: list[Words] = [(word,) for word in runner.command]
    if (index := package.registry_base_url.rstrip("/")) and not public:
        index = index.removesuffix(runner.index_path) + runner.index_path
        line.append((runner.index_option, escape(index)))
    exact: Words = (f"{package.identifier}{runner.at}{package.version}",)
    servers_own: list[Words] = []
    for argument in before:
        if argument[0] in runner.package_options:
            exact = (argument[0], exact[-1])
        elif argument[0] in runner.options and not servers_own:
            line.append(argument)
        elif argument not in (("-y",), ("--yes",), (package.identifier,)) or len(exact) == 2:
            servers_own.append(argument)
    rest = servers_own + after
    if package.registry_type == "nuget":
        return [*line, exact, ("--yes",), *([("--",), *rest] if rest else [])]
    return [*line, exact, *rest]


def _docker(package: Package, before: list[Words], env: dict[str, str]) -> list[Words]:
    """Adds to `env`: a value on the command line could be read by every user of the machine."""
    image = package.identifier
    parts = _IMAGE.fullmatch(image)
    if parts and not (parts["tag"] or parts["digest"]) and package.version:
        parts = _IMAGE.fullmatch(image := f"{image}:{package.version}")
    if not parts or not (parts["digest"] or parts["tag"] not in (None, ":latest")):
        raise ValueError(f"its image, {image!r}, has no exact tag or digest")
    line: list[Words] = [(word,) for word in _DOCKER]
    for argument in before:
        name, equals, value = argument[-1].partition("=")
        if argument[0] in ("-e", "--env") and equals and name.isidentifier() and inputs_in(value):
            env[name] = value
        elif len(argument) == 2 or argument[0] not in _DOCKER:
            line.append(argument)
    # An unset variable is not passed on, so an optional one's flag can stay.
    return [*line, *(("-e", escape(name)) for name in env), (image,)]


class _Form:
    """Turns a listing's values into templates, and gathers the inputs that they wait for."""

    def __init__(self) -> None:
        self._inputs: dict[str, Input] = {}
        self._names: dict[tuple[str, Input], str] = {}
        self._added = 0

    @property
    def inputs(self) -> tuple[Input, ...]:
        return tuple(self._inputs.values())

    def table(self, pairs: Iterable[Pair]) -> dict[str, str]:
        return {pair.name: self._value(pair.name, pair) for pair in pairs}

    def words(self, argument: Named | Positional) -> Words:
        if isinstance(argument, Positional):
            return (self._value(argument.value_hint or "value", argument),)
        flag = escape(argument.name)
        if argument.value is UNSET and argument.format == "boolean":
            return (self._ask(argument.name, argument, switch=flag),)
        return (flag,) if argument.value == "" else (flag, self._value(argument.name, argument))

    def substitute(
        self, text: str, variables: Mapping[str, Value], outer: Value | None = None
    ) -> str:
        """Fill each `{name}` that `variables` knows. Any other stays as it is."""
        template, literal = "", []
        for index, piece in enumerate(_VARIABLE.split(text)):
            if index % 2 == 0 or piece not in variables:
                literal.append(f"{{{piece}}}" if index % 2 else piece)
                continue
            self._count(variables[piece])
            if (fixed := variables[piece].value) is not UNSET:
                literal.append(fixed)
            else:
                # Escaped only once joined, as two harmless halves could spell a variable. A
                # dollar sign before the braces is a publisher's habit from the shell.
                template += escape("".join(literal).rstrip("$"))
                template += self._ask(piece, variables[piece], outer)
                literal = []
        return template + escape("".join(literal))

    def _count(self, used: Value) -> None:
        """A long value that is used many times could fill any memory."""
        self._added += len(used.value or used.default or "") + len(used.choices) + 1
        if self._added > LINE_CHARACTERS:
            raise ValueError(
                f"its variables add more than the limit of {LINE_CHARACTERS} characters"
            )

    def _value(self, name: str, given: Template) -> str:
        if given.value is UNSET:
            return self._ask(name, given)
        return self.substitute(given.value, given.variables, given)

    def _ask(
        self, name: str, given: Value, outer: Value | None = None, switch: str | None = None
    ) -> str:
        name = input_name(name)
        default = None if given.default is UNSET else escape(given.default)
        required = given.is_required or bool(outer and outer.is_required)
        wanted = Input(
            name,
            description=given.description or (outer.description if outer else ""),
            required=required and not switch,
            secret=given.is_secret or bool(outer and outer.is_secret) or looks_secret(name),
            default="true" if switch and required and default is None else default,
            choices=("true", "false") if switch else given.choices,
            switch=switch,
        )
        if (name, wanted) not in self._names:  # Two `-v` flags are two inputs.
            unique = f"{name}-{len(self._inputs) + 1}" if name in self._inputs else name
            self._names[name, wanted] = unique
            self._inputs[unique] = structs.replace(wanted, name=unique)
        return placeholder(self._names[name, wanted])
