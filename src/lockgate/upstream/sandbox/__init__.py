"""Confining a local server with bubblewrap. All of it reads the disk.

`folders` says which of the user's files a server gets, `mounts` how they are shown, and `home`
what is its own. Whether a server is confined at all is for the host to say.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from lockgate.config.limits import Limits
from lockgate.model.server import Target
from lockgate.trust import known_servers
from lockgate.upstream import launch
from lockgate.upstream.repositories import Watch
from lockgate.upstream.sandbox import folders, home, mounts, places, programs, system
from lockgate.upstream.sandbox.home import HOME
from lockgate.upstream.sandbox.system import command_line, problem, require

__all__ = [
    "Plan",
    "adapted",
    "command_line",
    "for_install",
    "plan",
    "problem",
    "require",
    "variables",
]

_OUTSIDE_ONLY = ("XDG_", "DISPLAY", "WAYLAND_DISPLAY", "XAUTHORITY", "TMP", "TEMP")
# These say nothing private. Proxies and registries may hold passwords.
_PLAIN = frozenset(
    ("PATH", "USER", "LOGNAME", "SHELL", "TERM", "TZ", "LANG", "LANGUAGE", "CI", "DO_NOT_TRACK")
).union(launch.CERTIFICATES)


class Plan(NamedTuple):
    options: list[str]
    command: list[str]
    watch: Watch | None  # For what the mounts cannot prevent.


def variables(target: Target, package: str | None) -> dict[str, str]:
    """Those that its entry declares, and inherited ones that it was granted or needs."""
    parent = os.environ if target.inherited is None else target.inherited
    names = known_servers.needs(package).variables if target.inherited is not None else ()
    names += target.permissions.variables if target.permissions else ()
    return {name: parent[name] for name in names if name in parent} | target.env


def adapted(target: Target) -> Target:
    """With what a server needs once its code is read-only, whether it is confined or not."""
    package = target.copy.package if target.copy else None
    needs = known_servers.needs(package)
    env = needs.env | variables(target, package)
    if package and (needs.saves_to or target.permissions is not None):
        home.inherit(target, package)
    if package and needs.saves_to and not Path(name := env.get(needs.saves_to, "")).is_absolute():
        own, name = home.folder(target), Path(name).name or needs.saved_as[0]
        home.carry_over(own, name, package, needs)
        env[needs.saves_to] = str((HOME if target.permissions is not None else own) / name)
    return replace(target, env=env)


def plan(
    target: Target, command: Sequence[str], env: Mapping[str, str], cwd: str, limits: Limits
) -> Plan:
    """For a server whose program has been found. Raises ValueError and OSError."""
    assert target.permissions is not None
    copy = target.copy
    package = copy.package if copy else None
    given = folders.of(target, package, command[1:])
    for folder in given.to_make:
        folder.mkdir(exist_ok=True)
    command, env = programs.without_shims(command, _environment(target, env), cwd, given)
    wanted = list(programs.files(command, env, cwd, given))
    if copy:
        wanted += programs.files([copy.interpreter], env, cwd, given)
    named = (Path(cwd, value) for name, value in env.items() if name.upper() in launch.CERTIFICATES)
    wanted += [path for path in named if path != Path(cwd)]

    own, shown = home.folder(target), [*given.write, *given.read]
    home.make(own, [*shown, *wanted, Path(cwd)])
    home.link(own, shown)
    if known_servers.needs(package).git:
        home.write_git_settings(own, cwd)

    table, guarded, tmp = mounts.Mounts(), mounts.guarded(target, given), home.temporary(own)
    table.add_own(HOME, own)
    table.add_own(places.TMP, tmp)
    table.add_folders(given, guarded)
    table.add_own(tmp, tmp)
    if copy:
        table.add_own(Path(copy.folder), Path(copy.folder).resolve(), "read")
    table.add_programs(path for path in wanted if not given.contain(path))

    env = {"HOME": str(HOME), "TMPDIR": str(tmp)} | env
    options = [*system.ISOLATED, *["--share-net"] * (target.permissions.network is True)]
    options += [*table.options(Path(cwd)), *mounts.setenv(env), "--chdir", cwd]
    # In a project, the user makes hooks and repositories too, and they must not be renamed.
    watch = None
    if target.entry.sandbox is True:
        roots = [it.resolve() for it in places.outermost(given.write)]
        watch = Watch(target.declared.name, roots, [*guarded, *places.own_folders()])
    if Path.home() in given.write:
        command = [str(Path.home()) if word in ("~", "~/") else word for word in command]
    return Plan(options, system.limited(command, limits), watch)


@contextlib.contextmanager
def for_install(
    command: Sequence[str], env: Mapping[str, str], folder: Path, readable: Sequence[Path] = ()
) -> Iterator[tuple[list[str], list[int]]]:
    """The command line and descriptors for an install script or a build, which has the network
    and can write only to `folder`."""
    given = folders.Folders(write=[folder])
    command, env = programs.without_shims(command, env, str(folder), given)
    wanted = [*readable]
    for words in (command, *([str(it)] for it in readable)):
        wanted += programs.files(words, env, str(folder), given)
    table = mounts.Mounts()
    table.add_folders(given)
    table.add_programs(path for path in wanted if not given.contain(path))
    scratch = ["--tmpfs", str(HOME), "--tmpfs", str(places.TMP)]
    options = [*system.ISOLATED, "--share-net", *scratch, *table.options(folder)]
    options += [*mounts.setenv({"HOME": str(HOME), **_inside(env)}), "--chdir", str(folder)]
    with tempfile.TemporaryFile() as file:
        yield command_line(file, options, command), [file.fileno()]


def _inside(env: Mapping[str, str]) -> dict[str, str]:
    """Without the variables that name places which a sandbox does not have."""
    return {k: v for k, v in env.items() if k != "HOME" and not k.startswith(_OUTSIDE_ONLY)}


def _environment(target: Target, env: Mapping[str, str]) -> dict[str, str]:
    if target.copy or target.inherited is not None:
        kept = {k: v for k, v in env.items() if k.upper() in _PLAIN or k.startswith("LC_")}
    else:  # Its npx or uvx has yet to download it.
        kept = _inside(env)
    declared = {name: env[name] for name in target.env}
    # Some editors pass these on only if an entry lists them, but they mean nothing inside.
    for name in ("HOME", "TMPDIR") if target.entry.sandbox is not True else ():
        if name in declared and places.is_broad(Path(declared[name]).resolve()):
            del declared[name]
    return kept | declared
