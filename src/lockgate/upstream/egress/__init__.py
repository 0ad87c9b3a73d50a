"""The network of a confined server that has a list of hosts.

The server has a network namespace with nothing in it. That is the boundary: what follows only adds
ways out, so a server that evades it, or a fault that stops it, reaches nothing.

1. `launcher` makes the kernel report each connect(), and opens two sockets inside the namespace.
2. On one, `relay` answers DNS. Only a listed name is looked up outside.
3. If `routes` allows a connect(), `connects` joins the server's socket to the other one.
4. `relay` makes the real connection, and copies bytes between the two.

All but the launcher, which ends at once, runs in Lockgate's own process.
"""

import functools
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from lockgate.net.firewall import Refused
from lockgate.policy.masking import MASK
from lockgate.protocol.text import command

if TYPE_CHECKING:
    from lockgate.net.client import Net

LAUNCHER = (sys.executable, "-I", "-S", str(Path(__file__).with_name("launcher.py")))
PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy")
_REMEMBERED, _EXPLAINED = 100, 3


@dataclass(eq=False)
class Egress:
    """What one server process may reach, and what it was refused."""

    server_name: str
    net: Callable[[], "Net"]
    hosts: Callable[[], bool | tuple[str, ...]]  # Asked each time, so a grant needs no restart.
    on_refused: Callable[[Refused], None]
    mask: Callable[[str], str]  # A server may put a secret in the name that it looks up.
    refused: dict[Refused, float] = field(default_factory=dict)  # When, by time.perf_counter().
    _explained: set[Refused] = field(default_factory=set)

    def refuse(self, refused: Refused) -> None:
        refused = Refused(self.mask(refused.host), refused.reason)
        self.refused.pop(refused, None)
        self.refused[refused] = time.perf_counter()
        if len(self.refused) > _REMEMBERED:
            self._explained.discard(oldest := next(iter(self.refused)))
            del self.refused[oldest]
        self.on_refused(refused)

    def explain(self, since: float, *, failed: bool) -> str:
        """What to add to an answer, if anything. Work that succeeded is told of each host once.
        A failure may also come from an earlier refusal, such as one while the server started."""
        during = [it for it, when in self.refused.items() if when >= since]
        new = [it for it in self.refused if it not in self._explained]
        found = (during or new) if failed else [it for it in during if it in new]
        self._explained.update(found)
        return " ".join(self._sentence(it) for it in found[:_EXPLAINED])

    def _sentence(self, refused: Refused) -> str:
        what = f"Lockgate's sandbox did not let this server reach {refused.host}"
        if refused.reason:
            return f"{what}: {refused.reason}."
        host = "HOST" if MASK in refused.host else refused.host
        grant = command("grant", self.server_name, "--host", host)
        return f"{what}. To allow it, the user can run `{grant}`."


@functools.cache
def unavailable() -> str | None:
    """Why a list of hosts cannot work on this system, if it cannot."""
    if sys.platform != "linux" or os.uname().machine not in ("x86_64", "aarch64"):
        return "a list of hosts needs Linux on x86-64 or ARM64"
    if [int(it) for it in re.findall(r"\d+", os.uname().release)[:2]] < [5, 6]:
        return "a list of hosts needs Linux 5.6 or later"
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    if scope.exists() and scope.read_text().strip() == "3":
        return "a list of hosts needs kernel.yama.ptrace_scope to be below 3"
    # A process can have one seccomp listener, and what it runs in may have taken that.
    filtered = b"Seccomp:\t0" not in Path("/proc/self/status").read_bytes()
    if filtered and subprocess.run(LAUNCHER, input=b"", capture_output=True).returncode:
        return "a list of hosts needs a seccomp listener, which this system does not give"
    return None
