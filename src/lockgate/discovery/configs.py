"""Reading editors' config files. Nothing that a file names is opened, run or contacted."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct, structs

from lockgate.config.files import read_text
from lockgate.config.parse import invalid
from lockgate.discovery import dialect, editors, jsonc
from lockgate.discovery.editors import Editor, Keys
from lockgate.model.candidate import Candidate, Source
from lockgate.model.entry import Entry
from lockgate.protocol.errors import LockgateError
from lockgate.protocol.wire import Json

_CONNECTION_KEYS = ("command", "url", "serverUrl", "httpUrl")


class Table(Struct, frozen=True):
    """One list of servers in a file."""

    keys: Keys
    project: str | None
    candidates: list[Candidate]
    names: tuple[str, ...] = ()  # Those of Lockgate's own entries too.


class EditorFile(Struct, frozen=True):
    editor: Editor
    path: Path
    text: str
    tables: list[Table]

    @property
    def candidates(self) -> list[Candidate]:
        return [candidate for table in self.tables for candidate in table.candidates]


def own(servers: Mapping[str, Entry], place: str, project: str | None) -> list[Candidate]:
    """The servers of a lockgate.toml."""
    return [
        Candidate(
            name=name,
            sources=(Source("config", place, name, "lockgate", project),),
            form=entry,
            enabled=entry.enabled,
        )
        for name, entry in servers.items()
    ]


def scan(editor: Editor, folder: Path) -> tuple[list[EditorFile], list[LockgateError]]:
    """The editor's files for a user in `folder`, and why the others could not be read."""
    places: list[tuple[Path, Path | None]] = [
        (path, None) for path in editors.user_files(editor) if path.is_file()
    ]
    files, errors = [], []
    for path, project in (*places, *editors.project_files(editor, folder)):
        try:
            files.append(read(path, editor, project))
        except LockgateError as error:
            errors.append(error)
    return files, errors


def read(path: Path, editor: Editor, project: Path | None) -> EditorFile:
    text = read_text(path)
    document = parse(text, str(path), toml=is_toml(path))
    source = Source("config", str(path), "", editor.id or None, str(project) if project else None)
    return EditorFile(editor, path, text, tables(document, editor, source))


def is_toml(path: Path) -> bool:
    return path.suffix.lower() == ".toml"


def parse(text: str, place: str, *, toml: bool = False) -> Json:
    try:
        document = tomllib.loads(text) if toml else jsonc.loads(text)
    except ValueError as error:
        raise invalid(place, str(error)) from None
    except RecursionError:
        raise invalid(place, "it is nested too deeply") from None
    if type(document) is not dict:
        raise invalid(place, "it does not hold a JSON object")
    return document


def tables(document: Json, editor: Editor, source: Source) -> list[Table]:
    inputs = dialect.declared_inputs(document.get("inputs") or at(document, ("mcp", "inputs")))
    found = []
    for keys, project, servers in _tables(document, editor, source):
        off = _switched_off(document, editor, project) if servers else set()
        allowed = at(document, ("mcp", "allowed"))  # Gemini CLI
        candidates = []
        for name, raw in servers.items():
            if not _is_lockgate(name, raw):
                spelled = structs.replace(source, name=name, project=project)
                one = dialect.candidate(raw, editor, spelled, inputs)
                if off & {name, name.lower()} or (type(allowed) is list and name not in allowed):
                    one = structs.replace(one, enabled=False)
                candidates.append(one)
        found.append(Table(keys, project, candidates, tuple(servers)))
    return found


def is_entry(raw: Any) -> bool:
    """Whether a value is one server, as opposed to a table of them."""
    return type(raw) is dict and any(type(raw.get(key)) in (str, list) for key in _CONNECTION_KEYS)


def _is_lockgate(name: str, raw: Any) -> bool:
    """Whether an entry leads to Lockgate, which must never end up behind itself."""
    if type(raw) is not dict:
        return False
    if name.lower() == "lockgate" and "command" not in raw:  # All that a gateway's URL shows.
        return True
    line = " ".join(str(raw.get(key, "")) for key in ("command", "args", "transport"))
    words = re.findall(r"""[^\s'",\[\]]+""", line)
    names = [re.split(r"[\\/]", word)[-1].lower() for word in words]
    starts = [i for i, word in enumerate(names) if re.fullmatch(r"lockgate(\.exe|[@=].*)?", word)]
    return bool(starts) and "stdio" in words[starts[0] :]


def _tables(
    document: Json, editor: Editor, source: Source
) -> Iterator[tuple[Keys, str | None, Json]]:
    # Both common roots are read in every file, since people copy them between editors.
    for keys in dict.fromkeys((*editor.tables, ("mcpServers",), ("servers",))):
        servers = at(document, keys)
        if keys == ("mcp",) and type(servers) is dict:
            # Other editors keep settings here, and OpenCode 2 a table of servers.
            servers = {name: raw for name, raw in servers.items() if _is_opencode(raw)} or None
        if type(servers) is dict:
            yield keys, source.project, servers
        elif servers is not None and keys != ("mcp",):
            raise invalid(source.place, f"`{'.'.join(keys)}` must be an object of servers by name")
    projects = document.get("projects")  # Claude Code keeps private servers for each project.
    for project in projects if type(projects) is dict else ():
        keys = ("projects", project, "mcpServers")
        if type(servers := at(document, keys)) is dict and servers:
            yield keys, project, servers


def _is_opencode(raw: Any) -> bool:
    return is_entry(raw) or (type(raw) is dict and type(raw.get("enabled")) is bool)


def _switched_off(document: Json, editor: Editor, project: str | None) -> set[str]:
    """The names that are switched off elsewhere than in their own entry."""
    lists = [at(document, ("mcp", "excluded"))]
    if editor.switches and (path := editors.expand(editor.switches)):
        switches = _settings(path)
        lists.append([name for name in switches if at(switches, (name, "enabled")) is False])
    if project:
        others = [document]
        if editor.id == "claude-code" and "projects" not in document:
            folders = (Path.home() / ".claude", Path(project, ".claude"))
            paths = [*editors.user_files(editor), folders[1] / "settings.local.json"]
            others += map(_settings, (*paths, *(folder / "settings.json" for folder in folders)))
        for other in others:
            for part in (other, at(other, ("projects", project))):
                lists += (at(part, (k,)) for k in ("disabledMcpServers", "disabledMcpjsonServers"))
    return {str(name) for names in lists if type(names) is list for name in names}


def _settings(path: Path) -> Json:
    return parse(read_text(path), str(path)) if path.is_file() else {}


def at(value: Any, keys: Keys) -> Any:
    for key in keys:
        value = value.get(key) if type(value) is dict else None
    return value
