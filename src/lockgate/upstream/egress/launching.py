"""Lockgate's side of `launcher.py`.

A launcher is a Python that takes a while to start. So it is started first, and waits for its
command while Lockgate checks the server's copy and plans its sandbox. Without one, it runs nothing.
"""

import asyncio
import contextlib
import os
import socket
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from lockgate.upstream import inherited
from lockgate.upstream.egress import LAUNCHER, PROXY_VARIABLES


class Launcher:
    process: asyncio.SubprocessTransport

    def __init__(self, opened: contextlib.ExitStack) -> None:
        self._opened, self._unused = opened, opened.enter_context(contextlib.ExitStack())
        self._command = opened.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self.options_file = opened.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._unused.enter_context(self._channel).setblocking(True)
        self._theirs = opened.enter_context(theirs)
        self._info = [self._kept(it) for it in os.pipe()]
        self._files = {path: self._kept(_holding(text)) for path, text in _files().items()}

    @classmethod
    async def start(cls) -> "Launcher":
        """The caller must close it."""
        with contextlib.ExitStack() as opened:
            self = cls(opened)
            own = [self._theirs.fileno(), self._command.fileno(), *self._info]
            inherited.withhold()
            self.process, _ = await asyncio.get_running_loop().subprocess_exec(
                asyncio.SubprocessProtocol,
                *(*LAUNCHER, *map(str, own)),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[*own, self.options_file.fileno(), *self._files.values()],
                start_new_session=True,
                env={},
                cwd="/",
            )
            self._unused.callback(self.process.close)
            self._theirs.close()
            self._opened = opened.pop_all()
        return self

    def options(self, variables: Iterable[str]) -> list[str]:
        """More options for bubblewrap, for a server that has these variables."""
        options = ["--info-fd", str(self._info[1])]
        for path, descriptor in self._files.items():
            options += ["--ro-bind-data", str(descriptor), str(path)]
        for name in variables:
            if name.lower() in PROXY_VARIABLES:
                options += ["--unsetenv", name]
        return options

    def run(self, command: Sequence[str], protocol: asyncio.SubprocessProtocol) -> socket.socket:
        """Gives the channel for its relay. That and the process are now the caller's."""
        if any("\0" in word for word in command):
            raise ValueError("an argument holds a NUL character")
        self._command.write(b"\0".join(map(os.fsencode, command)))
        self._command.seek(0)
        self._channel.send(b".")
        self.process.set_protocol(protocol)
        self._unused.pop_all()
        return self._channel

    def close(self) -> None:
        """Ends the process too, unless it was given a command."""
        self._opened.close()

    def _kept(self, descriptor: int) -> int:
        self._opened.callback(os.close, descriptor)
        return descriptor


def _holding(text: str) -> int:
    """A descriptor from which the text can be read."""
    read, write = os.pipe()
    os.write(write, os.fsencode(text))
    os.close(write)
    return read


def _files() -> dict[Path, str]:
    """With the machine's own hosts file, a name would be resolved without the relay seeing it."""
    wanted = {
        "/etc/resolv.conf": "nameserver 127.0.0.1\nsearch .\n",
        "/etc/hosts": f"127.0.0.1 localhost\n::1 localhost\n127.0.0.1 {socket.gethostname()}\n",
    }
    return {Path(name).resolve(): text for name, text in wanted.items() if Path(name).exists()}
