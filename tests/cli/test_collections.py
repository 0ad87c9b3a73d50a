"""A gateway runs the cycle collector seldom, but old garbage must not pile up."""

import subprocess
import sys

# Like closed connections: cycles that have lived a while. It prints the most that were garbage.
CHURN = """
import collections
from lockgate.cli.runtime import rare_collections

class Cycle:
    alive = 0
    def __init__(self):
        self.parts = [[self] for _ in range(100)]
        Cycle.alive += 1
    def __del__(self):
        Cycle.alive -= 1

held, most = collections.deque(maxlen=1000), 0
with rare_collections():
    for _ in range(15_000):
        held.append(Cycle())
        most = max(most, Cycle.alive - len(held))
print(most)
"""


def test_cycles_that_have_grown_old_are_collected_too():
    assert int(subprocess.check_output([sys.executable, "-c", CHURN])) < 2500
