"""A launcher waits for its command, and without one it runs nothing and ends."""

import asyncio
import contextlib
import os
import socket
import subprocess
from pathlib import Path

import pytest

from lockgate.upstream.egress import LAUNCHER
from lockgate.upstream.egress.launching import Launcher
from tests.support import needs


@pytest.fixture(autouse=True)
def _linux():
    needs.sandbox()


def children():
    tasks = Path("/proc/self/task").iterdir()
    return {pid for it in tasks for pid in (it / "children").read_text().split()}


def test_a_command_is_not_run_if_lockgate_ends_before_its_word(tmp_path):
    (tmp_path / "command").write_bytes(b"/usr/bin/touch\0" + bytes(tmp_path / "ran"))
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    ours.close()
    with theirs, (tmp_path / "command").open("rb") as file:
        descriptors = [theirs.fileno(), file.fileno()]
        line = [*LAUNCHER, *map(str, descriptors), "0", "1"]
        done = subprocess.run(line, pass_fds=descriptors, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("refused", [False, True])
async def test_an_unused_launcher_leaves_no_process_and_no_descriptor(refused):
    before, descriptors = children(), len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    with contextlib.closing(await Launcher.start()) as launcher:
        [pid] = children() - before
        if refused:  # It would become two arguments.
            with pytest.raises(ValueError, match="NUL"):
                launcher.run(["/bin/echo", "one\0two"], asyncio.SubprocessProtocol())
    async with asyncio.timeout(30):
        while pid in children() or len(os.listdir("/proc/self/fd")) > descriptors:  # noqa: PTH208
            await asyncio.sleep(0.01)
