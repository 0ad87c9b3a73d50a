"""What the watchdog does when Lockgate is killed."""

import subprocess
import sys

import pytest

from tests.support.processes import eventually, running

CHILD = "trap ': >warned' TERM; echo $$; while :; do sleep 0.05; done"
LOCKGATE = """
import subprocess, sys
from lockgate.upstream.groups import Group
child = subprocess.Popen(["sh", "-c", sys.argv[1]], stdout=subprocess.PIPE, start_new_session=True)
Group(child.pid, confined=sys.argv[2] == "True")
print(int(child.stdout.readline()), flush=True)
child.wait()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it has jobs, and no signals")
@pytest.mark.parametrize("confined", [False, True])
async def test_only_a_sandbox_is_killed_without_a_warning(tmp_path, confined):
    command = [sys.executable, "-c", LOCKGATE, CHILD, str(confined)]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as lockgate:
        pid = int(lockgate.stdout.readline())
        lockgate.kill()
    await eventually(lambda: not running(pid))
    assert (tmp_path / "warned").exists() != confined
