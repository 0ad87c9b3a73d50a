"""Which of the user's folders and files a confined server gets. Reads the disk.

1. It gets its entry's `roots`, and what a person granted. With `sandbox = true` that is all.
2. Otherwise it also gets the paths in its arguments and variables, the editor's roots, and the
   project. Of these, only an argument that the user spelled out may be as broad as their home.
3. A server can leave links in its folders. So no link leads out of a project or into credentials,
   and a path inside a writable one is not mounted again.
"""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

from msgspec import Struct

from lockgate.model.permissions import Permissions
from lockgate.model.server import Target
from lockgate.protocol import lazy
from lockgate.trust import known_servers
from lockgate.upstream.sandbox import places
from lockgate.upstream.sandbox.places import absolute, is_broad, within

SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".jar", ".rb", ".php", ".sh")
_MANIFESTS = ("package.json", "pyproject.toml")
_URL = lazy.regex(r"(?:jdbc:)?(file:(?://)?|unix://|(?:sqlite|duckdb)[\w+]*:(?:///?)?)([^?]*).*")
# A program writes a journal or a new copy beside such a file, so it needs the folder.
_DATA = (".db", ".sqlite", ".sqlite3", ".duckdb", ".jsonl")
_SESSION = lazy.regex(r"HOME|(?:OLD)?PWD|TE?MP(?:DIR)?|SHELL|XAUTHORITY|XDG_.*|LOCKGATE_.*")
_PROGRAMS = lazy.regex(r"(?:NODE_|PYTHON|LD_LIBRARY_|CLASS)?PATH|JAVA_HOME|.*_BROWSERS_PATH")
_CERTIFICATES = lazy.regex(r".*(?:CERTS?|CERT_FILE|CERT_DIR|CA_BUNDLE|CAFILE)")
_FOLDER_SETTING = lazy.regex(r".*(?:dir|directory|folder)", re.IGNORECASE)
_PATH_MAX = 4096


class Folders(Struct):
    write: list[Path] = []
    read: list[Path] = []
    project: Path | None = None  # It is in `write` too.
    withheld: list[Path] = []  # Named, but too broad to come by itself.
    to_make: list[Path] = []  # These are in `write` too.
    homeless: Path | None = None  # A data file that lies directly in the home folder.

    def contain(self, path: Path) -> bool:
        """Whether the server could have written it."""
        return within(path, [*self.write, *(it.resolve() for it in self.write)])

    def show(self, path: Path) -> bool:
        return self.contain(path) or within(path, [*self.read, *places.SYSTEM])


def of(target: Target, package: str | None, args: Sequence[str]) -> Folders:
    """`args` are the server's own. Raises ValueError for a root that it cannot have."""
    cwd, granted = target.cwd or str(Path.cwd()), target.permissions or Permissions()
    found = Folders(write=list(map(Path, target.roots)))
    for root in places.outermost(found.write):
        _check_root(target, root)
    for texts, paths in ((granted.write, found.write), (granted.read, found.read)):
        paths += filter(lambda it: _is_safe(it, cwd), (absolute(text, cwd) for text in texts))
    if target.entry.sandbox is not True:
        _add_unasked(found, target, known_servers.needs(package), args, cwd)
    found.write = list(dict.fromkeys(found.write))
    found.read = [it for it in dict.fromkeys(found.read) if it not in found.write]
    found.withheld = [it for it in dict.fromkeys(found.withheld) if not found.show(it)]
    return found


def dormant(target: Target, found: Folders) -> Folders:
    """The grants that give nothing today, such as a colleague's for a folder that is not here."""
    cwd, granted = target.cwd or str(Path.cwd()), target.permissions or Permissions()
    write, read = ([absolute(text, cwd) for text in it] for it in (granted.write, granted.read))
    return Folders(
        write=[it for it in write if it not in found.write],
        read=[it for it in read if it not in (*found.write, *found.read)],
    )


def project(target: Target) -> Path | None:
    cwd = Path(target.cwd or Path.cwd())
    return cwd if may_come_unnamed(cwd) else None


def may_come_unnamed(folder: Path) -> bool:
    real = folder.resolve()
    apart = is_broad(real) or within(real, places.SYSTEM) or places.holds_credentials(folder)
    return not apart and _is_safe(folder, "/")


def _add_unasked(
    found: Folders, target: Target, needs: known_servers.Needs, args: Sequence[str], cwd: str
) -> None:
    if needs.project and not target.roots and (folder := project(target)):
        found.project = folder
        found.write.append(folder)
    if needs.project:
        found.write += filter(may_come_unnamed, map(Path, target.editor_roots))
    if needs.git:
        found.write += [it for folder in found.write for it in _repository(folder)]
    for patterns, paths in ((needs.write, found.write), (needs.read, found.read)):
        matches = (it for text in patterns for it in _matches(absolute(text, "/")))
        paths += (it for it in matches if _is_safe(it, cwd))
    for before, word in zip(["", *args], args, strict=False):
        option, equals, value = word.partition("=")
        name, text = (option, value) if equals and word[0] == "-" else (before, word)
        # An editor may have filled in its open folder, and that may be the home folder.
        spelled = target.declared.own and word in target.entry.args and text[:1] in ("/", "~")
        for path in _paths(text, cwd):
            _add_named(found, path, cwd, name if name.startswith("-") else "", spelled, needs)
    for name, value in target.env.items():
        if _SESSION.fullmatch(name) or (name == "PATH" and name not in target.entry.env):
            continue
        if name == needs.saves_to and not value.startswith("/"):
            continue
        for path in _paths(value, cwd):
            if not (_PROGRAMS.fullmatch(name) or _CERTIFICATES.fullmatch(name.upper())):
                _add_named(found, path, cwd, name, False, needs)
            elif may_come_unnamed(path) and _is_safe(path, cwd):
                found.read.append(path)


def _add_named(
    found: Folders, path: Path, cwd: str, setting: str, spelled: bool, needs: known_servers.Needs
) -> None:
    real, home = path.resolve(), Path.home().resolve()
    if within(real, places.SYSTEM):
        return
    is_data = path.suffix in _DATA or (bool(setting) and setting == needs.saves_to)
    if is_data and not os.path.isdir(path):  # noqa: PTH112 (an argument may be anything)
        if may_come_unnamed(path.parent) and _is_safe(path.parent, cwd):
            found.write.append(path.parent)
            return
        if real.parent == home:
            found.homeless = path
    if not os.path.lexists(path):
        if _FOLDER_SETTING.fullmatch(setting) and _can_make(path, cwd) and not found.contain(path):
            found.to_make.append(path)
            found.write.append(path)
    elif is_broad(real) and not (spelled and real in (home, places.TMP)):
        found.withheld.append(home if home.is_relative_to(real) else path)
    elif not _is_safe(path, cwd):
        return
    elif path.suffix in SCRIPTS and path.is_file():  # As in `npx tsx ~/notes/src/server.ts`.
        homes = (it for it in path.parents if any((it / name).exists() for name in _MANIFESTS))
        found.read += [path, *filter(may_come_unnamed, itertools.islice(homes, 1))]
    elif path.is_file() and not is_data and os.access(path, os.X_OK):
        whole = needs.browser and may_come_unnamed(real.parent)  # It loads the files beside it.
        found.read += [path, real.parent] if whole else [path]
    else:
        found.write.append(path)


def _paths(text: str, cwd: str) -> Iterator[Path]:
    """One path, a URL of one, or a list of absolute ones."""
    if url := _URL.fullmatch(text):
        text = unquote(url[2]) if url[1].startswith("file") else url[2]
        # Some read sqlite:///a/b.db as relative, and some as absolute.
        text = f"/{text}" if url[1].endswith("///") and Path("/", text).parent.name else text
        parts = [text]
    elif "://" in text:
        return
    else:
        parts = re.split(r"[,:;] ?(?=[/~])", text)
    for part in parts:
        like_path = "/" in part or part in (".", "..", "~") or part.endswith(_DATA)
        if like_path and len(part) < _PATH_MAX and "\n" not in part:
            yield absolute(re.sub(r"^/+", "/", part), cwd)


def _matches(pattern: Path) -> list[Path]:
    with contextlib.suppress(OSError):
        return sorted(pattern.parent.glob(pattern.name))
    return []


def _can_make(path: Path, cwd: str) -> bool:
    mine = os.access(path.parent, os.W_OK) and path.parent != Path("/")
    return mine and not places.holds_credentials(path) and leads_nowhere_else(path, cwd)


def _is_safe(path: Path, cwd: str) -> bool:
    return os.path.exists(path) and leads_nowhere_else(path, cwd)  # noqa: PTH110 (never raises)


def leads_nowhere_else(path: Path, cwd: str) -> bool:
    real, folder = path.resolve(), Path(cwd)
    if real == Path("/") or within(real, places.KERNEL) or places.is_own(real):
        return False
    if path.is_relative_to(folder) and not is_broad(folder.resolve()):
        return real.is_relative_to(folder.resolve())
    return real == path or within(path, places.credentials()) or not places.holds_credentials(real)


def _repository(folder: Path) -> list[Path]:
    """The rest of the repository that a folder is part of, or a worktree of."""
    above = (it for it in (folder, *folder.parents) if os.path.lexists(it / ".git"))
    if (top := next(above, None)) is None or not may_come_unnamed(top):
        return []
    with contextlib.suppress(OSError, ValueError):
        if (marker := top / ".git").is_file():
            own = absolute(marker.read_text().removeprefix("gitdir:").strip(), str(top))
            # A server could write the marker, but not the repository's pointer back to it.
            back = absolute((own / "gitdir").read_text().strip(), str(own))
            if back == marker and own.parent.name == "worktrees" and own.resolve() == own:
                return [top, *filter(may_come_unnamed, [own.parent.parent])]
    return [top]


def _check_root(target: Target, root: Path) -> None:
    real, folder = root.resolve(), Path(target.declared.folder)
    if not real.exists():
        raise ValueError(f"its root {root} does not exist")
    if real == Path("/") or within(real, places.KERNEL):
        raise ValueError(f"a sandbox cannot have {root} as a root")
    if places.is_own(real):
        raise ValueError(f"its root {root} is Lockgate's own folder")
    # A commit could turn an approved "./docs" into a link to anywhere.
    inside = target.declared.scope == "project" and root.is_relative_to(folder)
    if inside and not real.is_relative_to(folder.resolve()):
        raise ValueError(f"its root {root} is a link out of the project, to {real}")
