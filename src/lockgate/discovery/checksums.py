"""Checking a listing's `fileSha256` against the package that the user's own tools would fetch.

They run in an empty folder, and install, build and run nothing. An index does not let the files
of a version change, so what was checked is what runs later.
"""

import asyncio
import hashlib
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path
from subprocess import PIPE

from msgspec import structs

from lockgate.model.candidate import Candidate, Checksum
from lockgate.protocol.errors import ConfigError

_SECONDS = 120
_NPM = ("npm", "pack", "--ignore-scripts", "--silent")
_UV = ("uv", "pip", "compile", "-", "--no-deps", "--generate-hashes", "--only-binary=:all:")


async def verify(candidate: Candidate) -> None:
    if problem := await _problem(candidate):
        raise ConfigError("not_addable", f"{candidate.name}: {problem}", stage="locate")


async def checked(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Each one that fails says why, and cannot be run."""
    pairs = [(one, await _problem(one)) for one in candidates]
    return [structs.replace(one, form=None, problem=why) if why else one for one, why in pairs]


async def _problem(candidate: Candidate) -> str | None:
    if (checksum := candidate.checksum) is None:
        return None
    try:
        digests = await asyncio.to_thread(_digests, candidate.via, checksum)
    except (OSError, subprocess.SubprocessError):
        return f"{checksum.package} could not be fetched to check its `fileSha256`"
    matches = checksum.sha256 in digests
    return None if matches else f"{checksum.package} does not match its `fileSha256`"


def _digests(kind: str, checksum: Checksum) -> list[str]:
    program, *arguments = (*_NPM, checksum.package) if kind == "npm" else _UV
    command = [shutil.which(program) or program, *arguments, *checksum.options]
    with tempfile.TemporaryDirectory() as empty:
        said = subprocess.check_output(
            command, input=checksum.package.encode(), cwd=empty, stderr=PIPE, timeout=_SECONDS
        )
        files = [hashlib.sha256(it.read_bytes()).hexdigest() for it in Path(empty).glob("*.tgz")]
    return files + re.findall(r"--hash=sha256:(\w+)", said.decode(errors="replace"))
