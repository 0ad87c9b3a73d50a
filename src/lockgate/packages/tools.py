"""Running the user's own npm, uv or container engine, with their registry settings.

These programs run outside the sandbox, so an entry gives them only what finds a registry.
"""

import asyncio
import contextlib
import functools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import Struct

from lockgate.model.code import Tree
from lockgate.model.server import STDERR_FOLLOWS, Target
from lockgate.protocol import lazy, text
from lockgate.protocol.errors import ServerError, TrustError
from lockgate.trust.runners import Request
from lockgate.upstream import inherited, launch
from lockgate.upstream.groups import Group

_SHOWN = 1500
_REGISTRY_SETTING = lazy.regex(
    r"npm_config_(?:@.*:)?registry|npm_config_//.*|npm_config_cafile|(?:npm|node_auth)_token"
    r"|uv_(?:default_|extra_)?index.*|uv_native_tls|pip_(?:extra_)?index_url|no_proxy"
    r"|ssl_cert_(?:file|dir)|node_extra_ca_certs",
    re.IGNORECASE,
)
_OWN_SETTING = lazy.regex(r"npm_config_.*|uv_.*|docker_.*|container_.*|path", re.IGNORECASE)
_PROXY = lazy.regex(r"(?:https?|all)_proxy", re.IGNORECASE)
# npm's stack traces push the cause out of sight, and its log goes with the working folder.
_NOISE = lazy.regex(r"^npm (?:error|ERR!) (?: {4}at |A complete log of this run).*\n?", re.M)
_CACHES = ("--cache", "--cache-dir")


class Resolved(Struct, frozen=True):
    tree: Tree
    hints: tuple[str, ...] = ()
    newest: str = ""  # The latest release of the server's own package, chosen or not.


class Done(Struct, frozen=True):
    ok: bool
    out: str
    err: str


def variable(env: Mapping[str, str], name: str) -> str | None:
    """Windows writes Path."""
    return env.get(name) or next((it for key, it in env.items() if key.upper() == name), None)


def _is_index(name: str) -> bool:
    return "INDEX" in name.upper() or "REGISTRY" in name.upper()


@dataclass
class Job:
    """The work on one server's packages."""

    target: Target = field(repr=False)
    request: Request = field(repr=False)
    seconds: float = 0  # For one run of a program.

    @functools.cached_property
    def env(self) -> dict[str, str]:
        """For npm or uv. A start that finds its copy does not need it."""
        own = self.target.declared.own
        theirs = {**(self.target.inherited or {}), **self.target.env}
        env = {k: v for k, v in os.environ.items() if not k.upper().startswith("LOCKGATE_")}
        env |= {
            name: value
            for name, value in theirs.items()
            if _REGISTRY_SETTING.fullmatch(name) or (own and _OWN_SETTING.fullmatch(name))
        }
        # A project's proxy would see the user's registry tokens.
        proxies = filter(_PROXY.fullmatch, theirs)
        env |= {it: theirs[it] for it in proxies if own or it not in self.target.env}
        # An editor's PATH may lack the folder of an npx that the entry names in full.
        if own and (runner := Path(self.request.runner)).is_absolute():
            env["PATH"] = os.pathsep.join([str(runner.parent), env.get("PATH", "")])
        return env

    def options(self) -> list[str]:
        """Those that the entry gives its runner, for a program that runs in another folder."""
        found = []
        for option in self.request.options:
            name, _, value = option.partition("=")
            if name in _CACHES and not self.target.declared.own:
                continue  # uv would trust what a project put there.
            is_path = name in (*_CACHES, "--userconfig")
            found.append(f"{name}={self._path(name, value)}" if is_path else option)
        return found

    def python(self) -> str:
        """The entry's choice: a version, or the path of a program or an environment."""
        wanted = self.request.python
        if not (wanted and os.path.exists(path := Path(self.target.cwd or "", wanted))):  # noqa: PTH110 (never raises)
            return wanted
        if (program := path / "bin/python" if path.is_dir() else path).is_symlink():
            in_venv = program.parent.with_name("pyvenv.cfg").exists()
            wanted = str(program.resolve()) if in_venv else wanted
        return str(self._path("--python", wanted))

    def _path(self, option: str, text: str) -> Path:
        """Such a file is obeyed outside the sandbox, with all of the user's variables."""
        declared = self.target.declared
        path = Path(self.target.cwd or "", os.path.expanduser(text)).absolute()  # noqa: PTH111 (never raises)
        if not declared.own and path.resolve().is_relative_to(Path(declared.folder).resolve()):
            raise self.not_lockable(f"its {option} is a file of the project")
        return path

    def which(self, program: str) -> str | None:
        folders = self.env.get("PATH", os.defpath).split(os.pathsep)
        return shutil.which(program, path=os.pathsep.join(filter(os.path.isabs, folders)))

    def program(self, name: str) -> str:
        if found := self.which(name):
            return found
        problem = f"{name} is needed to install {self.request.name}, and is not on PATH"
        raise ServerError("install_failed", problem, stage="locate", remedy=f"Install {name}.")

    async def run(self, command: Sequence[str], folder: Path) -> Done:
        return await self._run(command, cwd=folder, env=self.env)

    async def run_confined(
        self,
        command: Sequence[str],
        folder: Path,
        env: Mapping[str, str],
        read: Sequence[Path] = (),
    ) -> Done:
        """For a package's own code. It can write `folder`, and sees none of the user's files."""
        from lockgate.upstream import sandbox

        if reason := await asyncio.to_thread(sandbox.problem):
            problem = f"Install scripts and builds run only in the sandbox, but {reason}"
            remedy = f"To run them with all of your rights, use {self.remedy('--unlocked')}."
            raise ServerError("sandbox_unavailable", problem, stage="locate", remedy=remedy)
        # An index's URL may hold a password.
        mine = {k: v for k, v in self.env.items() if "@" not in v or not _is_index(k)}
        env = launch.environment(mine, env)
        with sandbox.for_install(command, env, folder, read) as (words, descriptors):
            inherited.withhold()
            return await self._run(words, cwd=Path("/"), env={}, keep=descriptors, confined=True)

    async def _run(
        self,
        command: Sequence[str],
        cwd: Path,
        env: Mapping[str, str],
        keep: Sequence[int] = (),
        confined: bool = False,
    ) -> Done:
        process = await asyncio.create_subprocess_exec(
            *command,
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=keep,
            start_new_session=sys.platform != "win32",
        )
        group = Group(process.pid, confined=confined)
        try:
            async with asyncio.timeout(self.seconds):
                out, err = await process.communicate()
        except TimeoutError:
            problem = f"Fetching {self.request.name} took more than {self.seconds:g} s"
            remedy = "Check the registry, or raise install_seconds under [limits]."
            raise ServerError("install_failed", problem, stage="locate", remedy=remedy) from None
        finally:
            group.kill()
            with contextlib.suppress(ProcessLookupError):
                await process.wait()
        said = (it.decode(errors="replace") for it in (out, err))
        return Done(process.returncode == 0, *said)

    def failed(self, what: str, done: Done, remedy: str = "") -> ServerError:
        output = _NOISE.sub("", done.err).strip() or done.out.strip()
        said = text.visible(output[-_SHOWN:])
        problem = f"{what} failed{STDERR_FOLLOWS}{said}\n"
        return ServerError("install_failed", problem, stage="locate", remedy=remedy)

    def remedy(self, flag: str) -> str:
        return f"`{text.command('approve', flag, self.target.declared.name)}`"

    def not_lockable(self, why: str) -> TrustError:
        remedy = f"To run it all the same, use {self.remedy('--unlocked')}."
        problem = f"{self.request.name} cannot be locked: {text.one_line(why)}"
        return TrustError("code_not_lockable", problem, stage="locate", remedy=remedy)

    def too_young(self) -> TrustError:
        problem = f"{self.request.name} needs a release that is too young to be chosen by default"
        remedy = f"Wait, or take it now with {self.remedy('--newest')}."
        return TrustError("release_too_young", problem, stage="locate", remedy=remedy)


def other_bytes(label: str) -> ServerError:
    """Not a TrustError: that would block the server even after the registry is mended."""
    problem = f"The registry's bytes for {label} differ from the locked hash, and were refused"
    remedy = "It was published again or tampered with. Tell whoever runs the registry."
    return ServerError("package_hash_mismatch", problem, stage="verify", remedy=remedy)


def young_hint(label: str) -> str:
    return f"{label} is a very recent release, taken since the entry names it [young_release]"


UNDATED = "the registry gives no dates, so a very recent release may be among these [no_dates]"
