"""Replacing an editor's servers with one entry for Lockgate, and putting them back.

Each list of servers (the user's, a project's) gets an agent and an entry of its own, so that a
project's servers are still offered only in that project. A receipt holds what was taken out.
"""

import hashlib
import math
import os
import re
import shutil
import sys
import sysconfig
import tomllib
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from msgspec import Struct, structs

from lockgate.config import edit
from lockgate.config.files import Config, data_folder
from lockgate.config.variables import escape, templates, variables
from lockgate.discovery import configs, editors, jsonc
from lockgate.discovery.adding import free_name
from lockgate.discovery.configs import Table
from lockgate.discovery.editors import Editor, Keys
from lockgate.discovery.switches import Switches
from lockgate.model.candidate import Candidate
from lockgate.model.entry import Entry
from lockgate.net import urls
from lockgate.protocol.errors import ServerError
from lockgate.protocol.wire import Json, as_list, as_object, at
from lockgate.store import Table as StoreTable

# These say where Lockgate's own files are, so the editor's entry repeats their values.
_PLACES = ("LOCKGATE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME")
_STORE_KEY = ("LOCKGATE_SECRET_KEY", "DBUS_SESSION_BUS_ADDRESS")


class Taken(Struct):
    """One list of servers that Lockgate stands in for."""

    keys: Keys
    entry: str  # The name of Lockgate's entry in it.
    agent: str
    own_agent: bool  # Made by `install`, and so for `uninstall` to remove.
    project: str | None = None
    servers: dict[str, str] = {}  # Each entry that was moved, as the file spelled it.


class Receipt(Struct):
    editor: str
    # The file before Lockgate, which is good for as long as nobody else has changed it since.
    original: bytes | None
    created: bool = False  # There was no such file.
    written: str = ""  # The digest of what Lockgate last wrote.
    config: str = ""  # The lockgate.toml that holds the agents.
    tables: list[Taken] = []


RECEIPTS = StoreTable("install", Receipt, secret=True)  # By the file's path.


def home_table(editor: Editor, files: Sequence[configs.EditorFile]) -> tuple[Path, Table]:
    """Where Lockgate's entry goes for a user who has no servers of their own in the editor."""
    paths = editors.user_files(editor)
    for file in files:
        for table in reversed(file.tables):
            if file.path in paths and not table.project:
                return file.path, table
    path = next((p for p in paths if p.is_file() and p.name != "settings.json"), None)
    path = path or next((p for p in paths if p.parent.is_dir()), paths[0])
    document = configs.parse(edit.Draft(path).text, str(path), toml=configs.is_toml(path))
    return path, Table(editor.tables[0], None, Switches(document, editor, None))


def new_names(
    editor: Editor, path: Path, table: Table, entries: Collection[str], agents: Collection[str]
) -> tuple[str, str]:
    """For Lockgate's entry in a list, and for its agent. Other lists have `entries` and `agents`.

    No two entries that an editor reads together share a name, since one would hide the other."""
    agent = editor.id
    if table.project:
        folder = re.sub(r"[^A-Za-z0-9]+", "-", Path(table.project).name).strip("-")[:30]
        agent += f"-{folder or 'project'}-{_digest(repr((str(path), table.keys)))[:6]}"
    agent = free_name([agent], agents)
    for name, raw in table.lockgate.items():  # As in a file that came from another machine.
        words = raw.get("command" if editor.command_list else "args")
        if type(words) is list and words[-2:] == ["--agent", agent]:
            return name, agent
    scope = "-local" if table.keys[0] == "projects" else "-project" if table.project else ""
    return free_name([f"lockgate{scope}"], {*entries, *table.names}), agent


def as_in_editor(candidate: Candidate) -> Candidate:
    """The candidate as its editor runs it: in the same folder, or over the same plain HTTP."""
    form, project = candidate.form, candidate.sources[0].project
    if form and form.url and _is_plain_and_far(form.url):
        return structs.replace(candidate, form=structs.replace(form, allow_http=True))
    if not form or not form.command:
        return candidate
    paths = {"cwd": form.cwd or ".", "env_file": form.env_file or ""}
    for key, path in list(paths.items()):
        if not path:
            del paths[key]
        elif path.startswith(("~", "${")) or Path(path).is_absolute():
            continue
        elif project:
            paths[key] = f"{escape(project)}/{path}".removesuffix("/.")
        elif path == ".":
            paths[key] = "${PWD}"  # The editor starts Lockgate where it started the server.
        else:
            problem = f"its path {path} follows the project that the editor has open"
            return structs.replace(candidate, form=None, problem=problem)
    return structs.replace(candidate, form=structs.replace(form, **paths))


def own_entry(
    editor: Editor, agent: str, config: Config, entries: Sequence[Entry], old: Json
) -> Json:
    """How the editor starts Lockgate. Editors have their own PATH, so the path is absolute.
    Whatever else the user or the editor has put in the `old` entry stays."""
    script = shutil.which("lockgate", path=sysconfig.get_path("scripts"))
    words = [script] if script else [sys.executable, "-P", "-m", "lockgate"]
    words += ["-c", str(config.main_file)] if config.explicit else []
    words += ["stdio", "--agent", agent]
    entry = editor.local | old
    entry |= {"command": words} if editor.command_list else {"command": words[0], "args": words[1:]}

    longest = max((one.timeout or 0 for one in entries), default=0)
    if longest and editor.timeout_key:
        wait = math.ceil(max(longest, config.limits.call_seconds) / editor.timeout_unit)
        had = old.get(editor.timeout_key)
        entry[editor.timeout_key] = max(wait, had) if isinstance(had, int | float) else wait

    names = sorted({*variables_read(config, entries), *_STORE_KEY} & os.environ.keys())
    env = dict(as_object(old.get(editor.env_key)))
    env |= {name: os.path.abspath(os.environ[name]) for name in _PLACES if os.environ.get(name)}  # noqa: PTH100
    if editor.forward and "NAME" in editor.forward:
        env = {name: editor.forward.replace("NAME", name) for name in names} | env
    elif editor.forward and names:
        listed = as_list(old.get(editor.forward))
        entry[editor.forward] = listed + [name for name in names if name not in listed]
    return entry | ({editor.env_key: env} if env else {})


def variables_read(config: Config, entries: Iterable[Entry]) -> set[str]:
    """The environment variables that Lockgate needs from the editor to serve these entries."""
    texts = [config.settings.store or "", *(t for one in entries for _, t in templates(one))]
    return {name for text in texts for name in variables(text) if ":" not in name} - {"PWD"}


class Takeover:
    """One editor's file as it is now, and its receipt. Store the receipt, then save the draft."""

    def __init__(self, editor: Editor, path: Path, receipt: Receipt | None) -> None:
        # A backup inside a project could be committed, secrets and all.
        outside = data_folder() / "backups" / f"{_digest(str(path))[:12]}-{path.name}"
        self.draft = edit.Draft(path, None if path in editors.user_files(editor) else outside)
        self._toml = configs.is_toml(path)
        self._document = configs.parse(self.draft.text, str(path), toml=self._toml)
        if receipt is None:
            exists = path.exists()
            receipt = Receipt(editor.id, path.read_bytes() if exists else b"", created=not exists)
        elif receipt.written != _digest(self.draft.text):
            receipt.original = None
        self.receipt = receipt

    def entry(self, taken: Taken) -> Json:
        """Lockgate's entry as the file has it, if it does."""
        return as_object(at(self._document, (*taken.keys, taken.entry)))

    def move(self, taken: Taken, names: Sequence[str], entry: Json) -> None:
        if is_new := taken not in self.receipt.tables:
            self.receipt.tables.append(taken)
            names = [*names, taken.entry]  # One that was there before comes back too.
        taken.servers |= self._cut(taken.keys, names)
        if is_new or self.entry(taken) != entry:
            if self._toml:
                self._cut(taken.keys, [taken.entry])
                self.draft.text = edit.toml_put(self.draft.text, (*taken.keys, taken.entry), entry)
            else:
                self.draft.text = jsonc.put(self.draft.text, taken.keys, taken.entry, entry)
        self.receipt.written = _digest(self.draft.text)

    def undo(self) -> list[str]:
        """Returns the names that were not put back, because the file has new entries so named."""
        if self.receipt.original is not None:
            self.draft.text = self.receipt.original.decode()
            return []
        kept = []
        for taken in self.receipt.tables:
            self._cut(taken.keys, [taken.entry])
            for name, spelled in taken.servers.items():
                keys, text = (*taken.keys, name), self.draft.text
                if name != taken.entry and at(self._document, keys) is not None:
                    kept.append(name)
                elif self._toml:
                    value = at(tomllib.loads(spelled), keys)
                    self.draft.text = edit.toml_put(text, keys, value, spelled)
                else:
                    self.draft.text = jsonc.put(text, taken.keys, name, spelled, raw=True)
        return kept

    def _cut(self, keys: Keys, names: Sequence[str]) -> dict[str, str]:
        cut = edit.toml_cut if self._toml else jsonc.cut
        self.draft.text, spelled = cut(self.draft.text, keys, names)
        return spelled


def _is_plain_and_far(url: str) -> bool:
    try:
        parsed = urls.parse(url)
    except ServerError:
        return False
    return parsed.scheme == "http" and not parsed.loopback


def _digest(text: str) -> str:
    return hashlib.sha256(text.removeprefix("\ufeff").encode(errors="replace")).hexdigest()
