"""Seeing whether a server has work left, such as applying its roots."""

import subprocess
import sys

import pytest

from lockgate.upstream.sandbox import activity
from tests.support.processes import eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

# Its child's second thread works from one line of input to the next.
WORKER = """
import os, sys, threading
if os.fork():
    sys.exit(os.wait()[1])
done = threading.Event()
def work():
    print(flush=True)
    while not done.is_set():
        pass
input()
threading.Thread(target=work).start()
input()
done.set()
sys.stdin.read()
"""


async def test_a_process_is_at_rest_only_while_no_thread_below_it_works():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", WORKER], **pipes) as process:
        await eventually(lambda: activity.is_at_rest(process.pid))
        process.stdin.write(b"\n")
        process.stdout.readline()
        seen = [activity.is_at_rest(process.pid) for _ in range(100)]
        process.stdin.write(b"\n")
        assert not any(seen)
        await eventually(lambda: activity.is_at_rest(process.pid))
    assert not activity.is_at_rest(process.pid)
