"""Fixing a floating package or image at its current version.

The user's own package manager is asked, so their registry settings apply. It runs in an empty
folder, where a project's settings do not, and it installs and builds nothing.
"""

import asyncio
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from subprocess import PIPE

from lockgate.cli import output
from lockgate.config.edit import Draft, toml_put
from lockgate.model.server import Declared
from lockgate.protocol.text import one_line
from lockgate.trust import packages

_SECONDS = 60
_VERSION = {
    "npm": r'"(\d+\.\d+\.\d+[\w.+-]*)"',
    "pypi": r"==(\d[\w.+!-]*)",
    "image": r"@(sha256:[0-9a-f]{64})",
}


def can_pin(declared: Declared) -> bool:
    return declared.in_file and packages.floating(declared.entry) is not None


async def pin(declared: Declared) -> bool:
    """Whether the config file was changed."""
    found = packages.floating(declared.entry)
    if found is None or not declared.in_file:
        return False
    with output.progress(f"Looking up {found.name}"):
        version = await asyncio.to_thread(_current, found, declared.entry.command or "")
    if version is None:
        output.note(f"No version of {one_line(found.name)} was found. Write one into the entry.")
        return False
    draft, args = Draft(Path(declared.source)), found.pinned(declared.entry.args, version)
    draft.text = toml_put(draft.text, ("servers", declared.name, "args"), list(args))
    draft.save()
    output.note(f"Pinned {args[found.index]} in {declared.source}.")
    return True


def _current(found: packages.Floating, launcher: str) -> str | None:
    engine = "podman" if "podman" in launcher else "docker"
    program, *arguments = {
        "npm": ["npm", "view", found.wanted, "version", "--json"],
        "pypi": ["uv", "pip", "compile", "-", "--no-deps", "--no-header", "--only-binary=:all:"],
        "image": [engine, "image", "inspect", "--format={{json .RepoDigests}}", found.wanted],
    }[found.kind]
    if (path := shutil.which(program)) is None:
        return None
    requirement = found.wanted.removesuffix("@latest").encode()
    try:
        with tempfile.TemporaryDirectory() as empty:
            said = subprocess.check_output(
                [path, *arguments], input=requirement, cwd=empty, stderr=PIPE, timeout=_SECONDS
            )
    except (OSError, subprocess.SubprocessError):
        return None
    versions = re.findall(_VERSION[found.kind], said.decode(errors="replace"))
    return versions[-1] if versions else None  # For a range, npm lists every match.
