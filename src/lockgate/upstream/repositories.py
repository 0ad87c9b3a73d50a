"""Disabling what a sandboxed server leaves in its roots for Git to run outside the sandbox.

Mounts protect the repositories that exist at the start, but cannot forbid a name. So the roots are
searched while the server runs and when it stops. A new hook, or a new config with more than plain
settings, is renamed. Nothing is deleted, since it may be the user's own.
"""

import asyncio
import contextlib
import hashlib
import logging
import os
import re
import secrets
import stat
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from lockgate.protocol import lazy
from lockgate.protocol.text import one_line

log = logging.getLogger("lockgate.upstream")

_PAUSE_SECONDS = 1
_PAUSE_FACTOR = 20  # A search of a large root must not keep a core busy.
_DEPTH = 200  # The walk is recursive.
_CONFIG_BYTES = 256 * 1024
# What `git init` and `git clone` write, and a name. None of it runs a program or names a file.
_PLAIN_SECTION = lazy.regex(
    rb'\[(?:core|user|extensions|(?:remote|branch|submodule) "[^"\\]*")\]', re.IGNORECASE
)
_PLAIN_SETTING = lazy.regex(
    rb"(?:repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|precomposeunicode"
    rb"|symlinks|objectformat|refstorage|name|email|url|fetch|remote|merge|active)"
    rb"\s*=(?!.*::)[^\\]*",
    re.IGNORECASE,
)


class Watch:
    def __init__(self, name: str, roots: Sequence[Path], protected: Sequence[Path]) -> None:
        """Reads the disk. What is there now, and what the server cannot write, is the user's."""
        self._name = name
        self._roots = roots
        self._protected = protected
        self._before = {(path, content) for _, path, content in self._found()}

    async def run(self) -> None:
        pause: float = _PAUSE_SECONDS
        while True:
            await asyncio.sleep(pause)
            started = time.monotonic()
            await asyncio.to_thread(self.search)
            pause = max(_PAUSE_SECONDS, (time.monotonic() - started) * _PAUSE_FACTOR)

    def search(self) -> None:
        for folder, path, content in self._found():
            if (path, content) in self._before:
                continue
            # By its folder's descriptor: the server could turn any part of the path into a link.
            new = f"{path.name}.{secrets.token_hex(4)}.disabled"
            try:
                os.rename(path.name, new, src_dir_fd=folder, dst_dir_fd=folder)
                outcome = f"It is now {new}; if it is yours, rename it back after the server stops"
            except OSError as error:
                outcome = f"It could not be disabled: {error.strerror}"
                self._before.add((path, content))
            said = f"{self._name}: {path} is new, and could make Git run a program. {outcome}."
            log.warning("%s", one_line(said))

    def _found(self) -> Iterator[tuple[int, Path, bytes]]:
        """Each hook or config file of Git, with its folder's descriptor and a digest."""
        hook_folders = set()
        for root in filter(os.path.isdir, self._roots):
            for place, folders, files, descriptor in os.fwalk(root):
                names, wanted = {*folders, *files}, []
                if place.count("/") > _DEPTH:
                    folders.clear()
                if place in hook_folders:
                    wanted = [name for name in names if "." not in name]
                elif "HEAD" in names or {"objects", "refs"} <= names:  # Whatever it is called.
                    if not names & {"objects", "commondir"}:
                        continue
                    hook_folders.add(f"{place}/hooks")
                    wanted = list(names & {"config", "config.worktree", "hooks"})
                for name in wanted:
                    path = Path(place, name)
                    if any(path.is_relative_to(each) for each in self._protected):
                        continue
                    content = _content(descriptor, name)
                    if content is not None and not (name.startswith("config") and _plain(content)):
                        yield descriptor, path, hashlib.sha256(content).digest()


def _content(folder: int, name: str) -> bytes | None:
    """None for a folder, and for what has gone. What cannot be read is not plain."""
    content = None
    with contextlib.suppress(OSError):
        mode = os.lstat(name, dir_fd=folder).st_mode
        if stat.S_ISDIR(mode):
            return None
        content = b"unreadable"
        if stat.S_ISLNK(mode):
            return b"link to " + os.fsencode(os.readlink(name, dir_fd=folder))
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with os.fdopen(os.open(name, flags, dir_fd=folder), "rb") as file:
            content = file.read(_CONFIG_BYTES) if stat.S_ISREG(mode) else content
    return content


def _plain(config: bytes) -> bool:
    lines = filter(None, map(bytes.strip, config.split(b"\n")))
    known = all(_PLAIN_SECTION.fullmatch(it) or _PLAIN_SETTING.fullmatch(it) for it in lines)
    return known and len(config) < _CONFIG_BYTES
