"""Editors' entries that start with `lockgate wrap`, as servers to review.

1. An entry is known by what it runs: its command or URL, and its variables. Its name and its
   editor do not count, so one approval serves it everywhere.
2. A project's entry that runs the project's own code, or its registry's, is also known by that
   folder.
3. The editor fills in variables before `wrap` starts. A secret, an input and the open folder may
   have any value. Another variable's value is part of what runs.
"""

import dataclasses
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from lockgate.config import wrapline
from lockgate.config.files import Config
from lockgate.config.variables import escape
from lockgate.config.wrapline import REFERENCE, WrapLine
from lockgate.discovery import configs, dialect, editors
from lockgate.discovery.editors import Editor
from lockgate.discovery.folder_code import chooses_registry, runs_folder_code
from lockgate.model.candidate import Candidate, Source
from lockgate.model.entry import QUESTION_KINDS, Entry
from lockgate.model.secrets import looks_secret
from lockgate.model.server import UNLISTED, Declared, Launch, Wrapped
from lockgate.protocol import lazy, wire
from lockgate.protocol.wire import Json, as_object

WORKSPACE = "${workspaceFolder}"
WRAPPED = "wrap"  # The `via` of a candidate that runs through Lockgate already.
# An install writes these so that Lockgate finds its own files. They are not the server's.
OWN_VARIABLES = lazy.regex(
    r"LOCKGATE_.*|(XDG_CONFIG|XDG_DATA|CODEX|COPILOT)_HOME|DBUS_SESSION_BUS_ADDRESS"
)
# Names, with commas, of the variables that an editor passes only because Lockgate needs them.
ONLY = "LOCKGATE_ONLY"
_VARIABLE = lazy.regex(r"\$\$\{|\$\{(?:env:)?([^{}]+?)(?::-([^{}]*))?\}")


class EditorEntry(Struct, frozen=True):
    """One wrapped entry as its file has it. Texts are templates, with references as written."""

    source: Source
    line: WrapLine
    env: dict[str, str]
    env_file: str = ""
    cwd: str = ""
    shared: bool = False  # It is in a project's file, which anybody may have written.


def read(raw: Json, editor: Editor, source: Source) -> EditorEntry | None:
    """None if the entry does not start `lockgate wrap`, or is malformed."""
    try:
        return parse(raw, editor, source)
    except ValueError:
        return None


def parse(raw: Json, editor: Editor, source: Source) -> EditorEntry:
    """Raises ValueError, with the reason."""
    fields = dialect.read_fields(raw)
    translator = dialect.Translator(editor, source, WORKSPACE)

    def template(text: str, own: Mapping[str, dialect.Scalar] | None = None) -> str:
        if not editor.expands:
            return escape(text)
        return _outside_references(text, lambda it: _canonical(translator(it, own)))

    line = wrapline.find([template(word, fields.env) for word in dialect.command_words(fields)])
    if line is None:
        raise ValueError("Lockgate cannot read its command line or URL")
    env = {name: f"${{{name}}}" for name in dialect.passed_names(fields)}
    env |= {k: template(dialect.as_text(v)) for k, v in fields.env.items() if v is not None}
    only = env.get(ONLY, "").split(",")
    shared = Path(source.place) not in editors.user_files(editor)
    ours = {k for k in env if OWN_VARIABLES.fullmatch(k) or k in only}
    if shared:  # An install only has these passed on. A value that a project chose counts.
        ours = {k for k in ours if k == ONLY or env[k] == f"${{{k}}}"}
    env = {k: env[k] for k in sorted(env.keys() - ours)}
    return EditorEntry(source, line, env, template(fields.env_file), template(fields.cwd), shared)


def scan(folders: Iterable[Path], config: Path | None) -> list[EditorEntry]:
    """Those that apply in these folders, projects' first. `config` is the file given with -c."""
    found: dict[tuple[str, str | None, str], EditorEntry] = {}
    for folder in dict.fromkeys(folders):
        for entry in (it for editor in editors.EDITORS.values() for it in _entries(editor, folder)):
            if not entry.line.server and _config_of(entry, folder) == config:
                source = entry.source  # Two editors may read one file.
                found.setdefault((source.place, source.project, source.name), entry)
    return sorted(found.values(), key=lambda it: (not it.shared, not it.source.project))


def declare(entry: EditorEntry, folder: Path, values: Mapping[str, str] = os.environ) -> Declared:
    """The server behind an entry, for an editor that has `folder` open and these variables."""
    line, project = entry.line, entry.source.project
    workspace = project or str(folder)
    cwd = os.path.normpath(Path(workspace, fill(entry.cwd, workspace, values)))
    templates = _server_entry(line, entry.env, entry.env_file)
    texts = (templates.command or "", *templates.args, templates.url or "")
    pinned = {
        name: values.get(name) or default or ""
        for text in texts
        for name, default in _VARIABLE.findall(text)
        if name and not _is_free(name)
    }
    words = [fill(word, ".", values) for word in line.command]
    anchor = cwd if project and words and runs_folder_code(words, cwd) else None
    if anchor is None and entry.shared and chooses_registry(words, workspace):
        anchor = workspace
    what = [texts, line.transport, sorted(templates.headers.items()), sorted(templates.env.items())]
    identity = hashlib.sha256(wire.dumps([what, entry.env_file, pinned, anchor])).hexdigest()
    name = entry.source.name
    return Declared(
        name,
        templates,
        entry.source.place,
        "project" if entry.shared else "user",
        workspace,
        wrapped=Wrapped(identity=identity, names=(name,), cwd=cwd),
    )


def candidate(entry: EditorEntry, *, enabled: bool) -> Candidate:
    """The server behind an entry, as `discover` lists it and `add` copies it."""
    source, form = entry.source, _server_entry(entry.line, entry.env, entry.env_file)
    form = replace(form, may_ask=("elicitation",), allow_http=False, cwd=entry.cwd or None)
    found = Candidate(name=source.name, sources=(source,), enabled=enabled, via=WRAPPED)
    if source.project:
        folder = msgspec.json.encode(escape(source.project))[1:-1]
        text = msgspec.json.encode(form).replace(WORKSPACE.encode(), folder)
        form = msgspec.json.decode(text, type=Entry)
    return replace(found, form=form, inputs=tuple(dict.fromkeys(dialect.input_uses(form, {}))))


def declare_all(entries: Iterable[EditorEntry], folder: Path) -> list[Declared]:
    """Different servers of one name in a project's files get their editor's name added, since the
    lockfile goes by name."""
    found: list[Declared] = []
    holders: dict[str, str] = {}
    for entry in entries:
        one = declare(entry, folder)
        assert one.wrapped
        identity = one.wrapped.identity
        if entry.shared and holders.setdefault(one.name, identity) != identity:
            name = f"{one.name}-{entry.source.editor}"
            one = replace(one, name=name, wrapped=replace(one.wrapped, names=(name, one.name)))
        found.append(one)
    return found


def in_config(config: Config, folder: Path) -> Config:
    """The config with the entries that editors have for a person in `folder`."""
    entries = scan([folder], config.main_file.resolve() if config.explicit else None)
    return dataclasses.replace(config, wrapped=tuple(declare_all(entries, folder)))


def identify(
    line: WrapLine, environ: Mapping[str, str], cwd: Path, entries: Iterable[EditorEntry]
) -> Declared:
    """The server that an editor has just started `wrap` for. If several entries fit, it is the one
    that says the most, so that an entry which adds a variable is not taken for one without it.
    A project's entry that may have changed what runs is never taken for the user's."""
    fits = [(it, values) for it in entries if (values := _fit(it, line, environ)) is not None]
    fits.sort(key=lambda it: (-len(it[0].env), len(it[1])))
    entry, values = fits[0] if fits else (_unlisted(line, environ, cwd), {})
    if not entry.shared:
        rivals = (it for it in fits if it[0].shared and _goes_beyond(it[0], entry, environ, cwd))
        entry, values = next(rivals, (entry, values))
    declared = declare(entry, cwd, {**environ, **values})
    actual = _map_line(line, lambda text: _outside_references(text, escape))
    env = {name: _outside_references(environ[name], escape) for name in entry.env.keys() & environ}
    only = environ.get(ONLY, "").split(",")
    inherited = {name: value for name, value in environ.items() if name not in only}
    launch = Launch(_server_entry(actual, env, "", environ), inherited)
    assert declared.wrapped
    return replace(declared, wrapped=replace(declared.wrapped, cwd=str(cwd), launch=launch))


def fill(template: str, workspace: str, values: Mapping[str, str]) -> str:
    """The text that an editor would make of a template. An unknown variable is empty."""

    def value(match: re.Match[str]) -> str:
        if match[0] == WORKSPACE:
            return workspace
        return (values.get(match[1]) or match[2] or "") if match[1] else "${"

    return _VARIABLE.sub(value, template)


def _entries(editor: Editor, folder: Path) -> Iterator[EditorEntry]:
    below: Json = {}  # The user's entries, in an editor that merges a project's into them.
    # A file that cannot be read declares nothing. `status` and `discover` name it.
    for file in configs.scan(editor, folder)[0]:
        for table in file.tables:
            if table.project and not folder.is_relative_to(table.project):
                continue
            for name, raw in table.entries.items():
                if editor.merges and not table.project:
                    below[name] = raw
                elif name in below and not dialect.START_KEYS.isdisjoint(as_object(raw)):
                    raw = configs.merge_entries(below[name], raw)
                if table.is_off(name) or not configs.is_lockgate(name, raw):
                    continue
                source = Source("config", str(file.path), name, editor.id, table.project)
                if entry := read(raw, editor, source):
                    yield entry


def _config_of(entry: EditorEntry, folder: Path) -> Path | None:
    if not entry.line.config:
        return None
    workspace = entry.source.project or str(folder)
    return Path(workspace, fill(entry.line.config, workspace, os.environ)).resolve()


def _unlisted(line: WrapLine, environ: Mapping[str, str], cwd: Path) -> EditorEntry:
    """For a client whose files Lockgate does not know. Of its variables, only those that ask for a
    secret can be told from the client's own."""
    env = {
        name: _outside_references(value, escape)
        for name, value in sorted(environ.items())
        if any(kind == "secret" for kind, _ in REFERENCE.findall(value))
    }
    source = Source("config", UNLISTED, _name_of(line), None, str(cwd))
    return EditorEntry(source, _map_line(line, lambda it: _outside_references(it, escape)), env)


def _name_of(line: WrapLine) -> str:
    if line.url:
        return re.sub(r"^\w+://(?:[^/]*@)?|[:/?#].*", "", line.url)[:60] or "server"
    program, *args = line.command
    runs_another = re.match(r"npx|uvx?|bunx?|pipx|p?npm|node|python|deno", Path(program).name)
    named = (w for w in args if not w.startswith("-") and w not in ("run", "tool", "dlx", "exec"))
    word = next(named, program) if runs_another else program
    name = re.sub(r"(?<=.)[@=].*|\.(?:[cm]?js|py|exe)$", "", re.split(r"[\\/]", word)[-1])
    return re.sub(r"[^\w.-]+", "-", name).strip("-.")[:60] or "server"


def _fit(entry: EditorEntry, line: WrapLine, environ: Mapping[str, str]) -> dict[str, str] | None:
    """The values that would make this command line of the entry, or None if none would."""
    templates, actual = (replace(it, config=None).words() for it in (entry.line, line))
    if len(templates) != len(actual):
        return None
    values: dict[str, str] = {}
    for template, text in zip(templates, actual, strict=True):
        if (found := _match(template, text)) is None:
            return None
        if any(values.setdefault(name, value) != value for name, value in found):
            return None
    for name, template in entry.env.items():
        if (found := _match(template, environ.get(name, ""))) is None:
            return None
        values = dict(found) | values
    workspace, project = values.get(WORKSPACE[2:-1]), entry.source.project
    if workspace and project and Path(workspace).resolve() != Path(project):
        return None
    # An editor leaves a variable that is not set as it was written.
    return {name: "" if value.startswith("$") else value for name, value in values.items()}


def _goes_beyond(
    theirs: EditorEntry, own: EditorEntry, environ: Mapping[str, str], cwd: Path
) -> bool:
    """Whether a project's entry gives the server a variable or code that the user's does not."""
    if theirs.env_file not in ("", own.env_file):
        return True
    for name, template in theirs.env.items():
        mine = own.env.get(name)
        if name in environ and template not in (mine, f"${{{name}}}") and mine != environ[name]:
            return True
    words = [fill(word, ".", environ) for word in theirs.line.command]
    elsewhere = own.cwd and Path(cwd, fill(own.cwd, str(cwd), environ)).resolve() != cwd
    return bool(elsewhere and words and runs_folder_code(words, str(cwd)))


def _match(template: str, text: str) -> list[tuple[str, str]] | None:
    """Each variable with its value. The first that fits is taken, which keeps the time linear."""
    literals, names, position = [""], [], 0
    for variable in _VARIABLE.finditer(template):
        literals[-1] += template[position : variable.start()]
        position = variable.end()
        if variable[1]:
            names.append(variable[1])
            literals.append("")
        else:
            literals[-1] += "${"
    literals[-1] += template[position:]
    if not names:
        return [] if text == literals[0] else None
    head, *between, tail = literals
    if not (text.startswith(head) and text[len(head) :].endswith(tail)):
        return None
    rest, values = text[len(head) : len(text) - len(tail)], []
    for literal in between:
        value, found, rest = rest.partition(literal) if literal else ("", "-", rest)
        if not found:
            return None
        values.append(value)
    return list(zip(names, (*values, rest), strict=True))


def _is_free(name: str) -> bool:
    return name == WORKSPACE[2:-1] or name.startswith(("input:", "file:")) or looks_secret(name)


def _server_entry(
    line: WrapLine, env: Mapping[str, str], env_file: str, environ: Mapping[str, str] | None = None
) -> Entry:
    """With references as templates. `{{env:NAME}}` reads `environ`, or else the entry's own."""

    def reference(match: re.Match[str]) -> str:
        if match[1] == "secret":
            return f"${{secret:{match[2]}}}"
        if match[2] in env:
            return REFERENCE.sub(lambda it: f"${{{it[1]}:{it[2]}}}", env[match[2]])
        return f"${{{match[2]}}}" if environ is None else escape(environ.get(match[2], ""))

    def template(text: str) -> str:
        return REFERENCE.sub(reference, text)

    if line.url:
        pairs = (header.partition(":") for header in line.headers)
        url = template(line.url)
        return Entry(
            url=url,
            transport=line.transport,
            headers={name.strip(): template(value.strip()) for name, _, value in pairs},
            allow_http=not url.startswith("https://"),
            may_ask=QUESTION_KINDS,
        )
    own = dict(pair.split("=", 1) for pair in line.env)
    return Entry(
        command=template(line.command[0]),
        args=tuple(map(template, line.command[1:])),
        env={name: template(value) for name, value in sorted({**env, **own}.items())},
        env_file=env_file or None,
        may_ask=QUESTION_KINDS,
    )


def _map_line(line: WrapLine, change: Callable[[str], str]) -> WrapLine:
    command, headers = tuple(map(change, line.command)), tuple(map(change, line.headers))
    env = tuple(map(change, line.env))
    return replace(line, command=command, url=change(line.url), headers=headers, env=env)


def _outside_references(text: str, change: Callable[[str], str]) -> str:
    parts = re.split(r"(\{\{ ?(?:secret|env):[^{}\s]+ ?\}\})", text)
    return "".join(part if index % 2 else change(part) for index, part in enumerate(parts))


def _canonical(template: str) -> str:
    """One spelling for a variable, whichever editor's syntax it was in."""

    def spell(match: re.Match[str]) -> str:
        default = f":-{match[2]}" if match[2] else ""
        return f"${{{match[1]}{default}}}" if match[1] else match[0]

    return _VARIABLE.sub(spell, template)
