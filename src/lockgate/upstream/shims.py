"""The real program behind a version manager's shim, which cannot run in a sandbox."""

import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from lockgate.protocol import lazy

_MANAGER = lazy.regex(rb'\b(pyenv|nodenv|rbenv|asdf|mise)"? (?:exec|x) ')
_SECONDS = 30


def resolve(program: Path, env: Mapping[str, str], folder: Path) -> Path:
    """The program that a shim would run in this folder. Any other program is itself."""
    manager = _manager(program)
    # Volta, snap and others link `node` to a program of their own. Node knows where it is.
    if manager is None and program.name == "node" and "node" not in program.resolve().name:
        manager, question = program, ["-p", "process.execPath"]
    elif manager is None:
        return program
    else:
        question = ["which", program.name]
    # The manager runs outside the sandbox, so it gets no other variable of the server's.
    chosen = {name: value for name, value in env.items() if name.endswith("_VERSION")}
    root = {f"{manager.name.upper()}_ROOT": str(program.parent.parent)}
    try:
        done = subprocess.run(
            [manager, *question],
            env={**os.environ, **(root if manager.name.endswith("env") else {}), **chosen},
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise ValueError(f"{manager.name} did not say where {program.name} is") from None
    real = Path(os.fsdecode(done.stdout.strip()))
    if done.returncode or not real.is_absolute():
        said = done.stderr.decode(errors="replace").strip().partition("\n")[0][:200]
        raise ValueError(f"{manager.name} finds no {program.name} behind its shim: {said}")
    return real


def _manager(program: Path) -> Path | None:
    if program.parent.name != "shims":
        return None
    if (target := program.resolve()).name == "mise":
        return target
    with program.open("rb") as file:
        if (named := _MANAGER.search(file.read(4096))) is None:
            return None
    places = [str(program.parent.parent / name) for name in ("bin", "libexec")]
    path = os.pathsep.join([*places, os.environ.get("PATH", "")])
    found = shutil.which(name := named[1].decode(), path=path)
    if found is None:
        raise ValueError(f"{program} is a shim, and {name} is not on PATH")
    return Path(found)
