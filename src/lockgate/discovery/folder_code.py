"""Whether a command runs code from its working folder.

`node server.js` is another program in every project, so one project's approval must not serve the
next. `uvx mcp-server-git` is the same program everywhere.
"""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from lockgate.protocol import lazy

_INTERPRETER = lazy.regex(r"(python|pypy|py|node|tsx|ts-node|ruby|perl|php|lua|java|pwsh)[\d.]*")
# These read what to run from the folder, or hide it in a script of their own.
_PROJECT_TOOL = lazy.regex(
    r"npm|pnpm|yarn|bun|deno|uv|poetry|pdm|hatch|pipenv|pixi|conda|make|just|task|mise|cargo|go"
    r"|dotnet|mvn|gradle|sbt|mix|bundle|composer|swift|nix|docker-compose|env|cmd|powershell"
    r"|(ba|z|da|fi)?sh"
)
_PACKAGE_RUNNERS = (("pnpm", "dlx"), ("yarn", "dlx"), ("uv", "tool"), ("npm", "exec"))
_CODE = lazy.regex(r".*\.([cm]?[jt]sx?|py|rb|pl|php|lua|sh|ps1|jar|dll|wasm|whl|tgz)(:\w+)?")
_REGISTRY = lazy.regex(rb"^[^#;\n]*(?:registry|scopes)", re.MULTILINE)
_SETTINGS = {
    **dict.fromkeys(("npx", "npm", "pnpm", "pnpx"), (".npmrc",)),
    **dict.fromkeys(("bunx", "bun"), (".npmrc", "bunfig.toml")),
}
_SOURCE_FLAGS = ("--from", "--with", "--with-editable", "--spec", "--package", "--directory", "-p")


def runs_folder_code(command: Sequence[str], folder: str) -> bool:
    program, *args = command
    name = PureWindowsPath(program).name.lower().removesuffix(".exe").removesuffix(".cmd")
    if name == "cmd" and args[:1] == ["/c"] and args[1:]:
        return runs_folder_code(args[1:], folder)
    if re.search(r"[\\/]", program) and not _is_absolute(program):
        return True
    values = [word.partition("=")[2] if word.startswith("-") else word for word in args]
    if any(_CODE.fullmatch(value) and not _is_absolute(value) for value in values):
        return True
    first = next((word for word in args if not word.startswith("-")), "")
    if _INTERPRETER.fullmatch(name):
        if "-m" in args[:-1]:
            module = Path(folder, args[args.index("-m") + 1].partition(".")[0])
            return module.is_dir() or Path(f"{module}.py").is_file()
        return not _is_absolute(first)
    if _PROJECT_TOOL.fullmatch(name) and (name, first) not in _PACKAGE_RUNNERS:
        return not _is_absolute(first)
    sources = [args[i + 1] for i, word in enumerate(args[:-1]) if word in _SOURCE_FLAGS]
    if name in ("npx", "uvx", "bunx", "pipx", "pnpm", "yarn", "uv", "npm"):
        return any(word.startswith((".", "$", "file:")) for word in (first, *sources))
    return first == "compose"


def chooses_registry(command: Sequence[str], folder: str) -> bool:
    """Whether the folder's own settings say where the command's packages come from."""
    programs = (PureWindowsPath(word).stem.lower() for word in command[:3])  # As in `cmd /c npx`.
    for path in (Path(folder, name) for it in programs for name in _SETTINGS.get(it, ())):
        with contextlib.suppress(OSError):
            if path.is_file() and _REGISTRY.search(path.read_bytes()):
                return True
    return False


def _is_absolute(word: str) -> bool:
    return word.startswith(("/", "~", "\\\\")) or PureWindowsPath(word).is_absolute()
