"""Python packages: `uv pip compile` resolves for every platform, and `uv pip install` installs."""

import re
import sys
import tempfile
import tomllib
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from lockgate.model.code import Package, Tree
from lockgate.packages import copies, entry_points, settings, startup_files, tools
from lockgate.packages.copies import Script
from lockgate.packages.tools import Done, Job, Resolved
from lockgate.protocol.errors import TrustError
from lockgate.protocol.wire import Json
from lockgate.trust import packages, runners

_PYTHON = "Scripts/python.exe" if sys.platform == "win32" else "bin/python"
_NO_WHEEL = re.compile(r"Wheels are required for `([\w.-]+)`")
_NEWER_PYTHON = re.compile(r"Python>=(\d+\.\d+)")
_INDEX_SETTING = re.compile(r"UV_(?:DEFAULT_|EXTRA_)?INDEX.*")
_TOGETHER = 3600  # The packages of one release are published within this many seconds.


class NeedsBuild(TrustError):
    """Some packages have no wheel, and building one runs its code."""

    names: tuple[str, ...] = ()


async def resolve(job: Job, folder: Path, cutoff: float | None, builds: Sequence[str]) -> Resolved:
    """The newest tree of what was published before `cutoff`."""
    request, hints = job.request, []
    uv = await _resolver(job, folder, builds, "")
    done = await uv.compile()
    if not done.ok and not request.python and (newer := _NEWER_PYTHON.findall(_words(done))):
        oldest = max(newer, key=lambda it: tuple(map(int, it.split("."))))
        uv = await _resolver(job, folder, builds, oldest)  # As uvx does.
        done = await uv.compile()
    uv.check(done, f"Resolving {request.name}")
    lock = tomllib.loads(done.out)
    dates = {it["name"]: _published(it) for it in lock["packages"]}
    newest = next(it.get("version", "") for it in lock["packages"] if it["name"] == request.name)
    if not all(dates.values()):
        hints.append(tools.UNDATED)
    if cutoff and any(it > cutoff for it in map(_published, lock["packages"])):
        exact = (it for it in request.wanted if runners.exact_version("pypi", it))
        young = [it for it in (runners.name_of("pypi", it) for it in exact) if dates[it] > cutoff]
        named = (it for it in lock["packages"] if it["name"] in young)
        hints += (tools.young_hint(f"{it['name']}@{it['version']}") for it in named)
        # uv takes a file without a date for too young, unless its package is exempt.
        exempt = [*young, *(name for name, date in dates.items() if not date)]
        options = [f"--exclude-newer-package={name}=false" for name in exempt]
        done = await uv.compile(_exclude_newer(cutoff), *options)
        if not done.ok and young:
            hints.append("it needs dependencies that are as recent [young_release]")
            released = max(dates[name] for name in young) + _TOGETHER
            done = await uv.compile(_exclude_newer(released), *options)
        if not done.ok and "No solution" in done.err:
            raise job.too_young()
        uv.check(done, f"Resolving {request.name}")
        lock = tomllib.loads(done.out)
    found = tuple(_package(job, it) for it in lock["packages"])
    built = tuple(sorted({it.name for it in found} & set(builds)))
    tree = Tree(kind="pypi", wanted=request.wanted, packages=found, python=uv.version, builds=built)
    return Resolved(tree, tuple(hints), await uv.newest() if request.exact else newest)


async def install(job: Job, tree: Tree, folder: Path) -> tuple[Script, ...]:
    uv = await _Uv.create(job, folder, tree.builds, tree.python)
    python = uv.python.resolve()
    site = next(folder.glob("venv/[Ll]ib/**/site-packages"))
    from_uv = set(site.iterdir())
    (folder / "locked.txt").write_text("".join(map(_requirement, tree.packages)), "utf-8")
    # Links would share their bytes with uv's cache. uv's own compiling would run .pth files.
    options = ("--require-hashes", "--no-deps", "--link-mode=copy", "--no-compile-bytecode")
    done = await uv.pip("install", "--requirement=locked.txt", *options)
    if refused := re.search(r"Hash mismatch for `([\w.-]+)==([^`]+)`", _words(done)):
        raise tools.other_bytes(f"{refused[1]}@{refused[2]}")
    uv.check(done, f"Installing {job.request.name}")
    copies.remove(folder / "cache")
    if site.resolve() != site:
        raise job.not_lockable("a build moved its files out of Lockgate's folder")
    scripts = startup_files.disarm(site, tree, from_uv)
    if uv.is_cpython:
        entry_points.quicken(uv.python.parent)
    # Python cannot add its bytecode to a read-only copy later. Some packages hold broken files.
    command = [str(python), "-I", "-S", "-m", "compileall", "-qq", str(site)]
    await (job.run_confined(command, folder, {}) if tree.builds else job.run(command, folder))
    return scripts


async def _resolver(job: Job, parent: Path, builds: Sequence[str], oldest: str) -> "_Uv":
    """In a new folder: a build may have left links or a uv.toml in the last one."""
    folder = Path(tempfile.mkdtemp(dir=parent))
    (folder / "wanted.txt").write_text("\n".join(job.request.wanted), "utf-8")
    (folder / "name.txt").write_text(job.request.name, "utf-8")
    return await _Uv.create(job, folder, builds, oldest)


class _Uv:
    """uv, for one environment. If anything is built from source, it runs in the sandbox."""

    def __init__(self, job: Job, folder: Path, builds: Sequence[str]) -> None:
        self._job, self._folder, self._builds = job, folder, builds
        self.python = folder / "venv" / _PYTHON
        self._real_python = self.python.resolve()
        facts = (folder / "venv" / "pyvenv.cfg").read_text("utf-8")
        self.version: str = re.findall(r"version_info = (\d+\.\d+)", facts)[0]
        self.is_cpython = "implementation = CPython" in facts

    @classmethod
    async def create(cls, job: Job, folder: Path, builds: Sequence[str], oldest: str) -> "_Uv":
        if packages.program(job.request.runner) == "pipx":
            job.env = dict(settings.of_pip(job.env)) | job.env
        # Like uvx, take no settings from the folders above.
        (folder / "pyproject.toml").write_text("[tool.uv]\n", "utf-8")
        attempts = [[f"--python={job.python()}"] if job.request.python else []]
        if oldest and not job.request.python:  # That very version is sure to have its wheels.
            attempts = [[f"--python={oldest}", "--no-python-downloads"], [f"--python=>={oldest}"]]
        for options in attempts:
            copies.remove(folder / "venv")
            command = [job.program("uv"), "venv", "--no-project", "--quiet", *options, "venv"]
            if (done := await job.run(command, folder)).ok:
                return cls(job, folder, builds)
        raise job.failed(f"Finding a Python for {job.request.name}", done)

    async def compile(self, *options: str, wanted: str = "wanted.txt") -> Done:
        form = ("--universal", "--format=pylock.toml", "--generate-hashes")
        return await self.pip("compile", wanted, *form, *options)

    async def newest(self) -> str:
        done = await self.compile("--no-deps", wanted="name.txt")
        return str(tomllib.loads(done.out)["packages"][-1].get("version", "")) if done.ok else ""

    async def pip(self, *words: str) -> Done:
        job, folder = self._job, self._folder
        command = [job.program("uv"), "pip", *words, f"--python={self.python}", "--color=never"]
        command += [*job.options(), "--only-binary=:all:"]
        if not self._builds:
            return await job.run(command, folder)
        command += (f"--no-binary={name}" for name in self._builds)
        env = {name: it for name, it in job.env.items() if _INDEX_SETTING.fullmatch(name)}
        env["UV_CACHE_DIR"], read = str(folder / "cache"), [self._real_python]
        home = Path(job.env.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        if (own := Path(job.env.get("UV_CONFIG_FILE") or home / "uv/uv.toml")).is_file():
            env["UV_CONFIG_FILE"] = str(own)
            read.append(own)
        return await job.run_confined(command, folder, env, read)

    def check(self, done: Done, what: str) -> None:
        if done.ok:
            return
        if names := tuple(sorted(set(_NO_WHEEL.findall(_words(done))) - set(self._builds))):
            problem = f"{', '.join(names)} must be built from source, which runs its code"
            remedy = f"To build it in the sandbox, use {self._job.remedy('--allow-scripts')}."
            error = NeedsBuild("source_build_needed", problem, stage="locate", remedy=remedy)
            error.names = names
            raise error
        raise self._job.failed(what, done)


def _words(done: Done) -> str:
    """uv folds its messages."""
    return " ".join(done.err.replace("│", " ").split())


def _exclude_newer(seconds: float) -> str:
    return f"--exclude-newer={datetime.fromtimestamp(seconds, UTC).isoformat()}"


def _files(entry: Json) -> list[Json]:
    return [*entry.get("wheels", ()), *filter(None, [entry.get("sdist")])]


def _published(entry: Json) -> float:
    """When its last file was. Zero if the index does not say."""
    dates = (it["upload-time"].timestamp() for it in _files(entry) if "upload-time" in it)
    return float(max(dates, default=0))


def _package(job: Job, entry: Json) -> Package:
    hashes = {f"sha256:{sha}" for it in _files(entry) if (sha := it["hashes"].get("sha256"))}
    if not hashes:
        raise job.not_lockable(f"no index gives a hash for {entry['name']}")
    fields = {name: entry[name] for name in ("name", "version", "marker") if name in entry}
    try:
        return msgspec.convert(fields | {"hashes": sorted(hashes)}, Package)
    except msgspec.ValidationError as error:
        raise job.not_lockable(f"uv resolved it to something unexpected: {error}") from None


def _requirement(package: Package) -> str:
    marker = f" ; {package.marker}" if package.marker else ""
    hashes = "".join(f" --hash={it}" for it in package.hashes)
    return f"{runners.python_name(package.name)}=={package.version}{marker}{hashes}\n"
