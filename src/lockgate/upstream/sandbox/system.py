"""Starting bubblewrap, and whether this system can."""

import functools
import os
import re
import shutil
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import IO

from lockgate.config.limits import Limits
from lockgate.protocol.errors import ServerError

ISOLATED = ("--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL")
NAMESPACES = (
    "Let bubblewrap use user namespaces. Ubuntu 24.04 restricts them:"
    " see docs/reference/sandbox.md."
)
# Before PATH, which may name a folder that a server can write.
FOLDERS = ("/usr/bin", "/bin", "/usr/local/bin")
_PROBE_SECONDS = 30
_COUNTS_BY_NAMESPACE = (5, 14)  # An older Linux counts all of the user's processes.
_probing = threading.Lock()


def problem() -> str | None:
    """Why there is no sandbox here, with the remedy."""
    with _probing:  # A second thread waits for the first one's trial.
        return _probe()


@functools.cache
def _probe() -> str | None:
    if sys.platform != "linux":
        return "a sandbox needs Linux. Run Lockgate in a Linux container or machine."
    if (program := _bubblewrap()) is None:
        return "bubblewrap is missing. Install the bubblewrap package."
    true = shutil.which("true", path=os.defpath) or sys.executable
    probe = [program, *ISOLATED, "--ro-bind", "/", "/", "--proc", "/proc", true, "--version"]
    try:
        done = subprocess.run(
            probe, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return None  # A busy machine is no reason to run without a sandbox.
    said = done.stderr.decode(errors="replace").strip().partition("\n")[0]
    return f"{said.rstrip('.')}. {NAMESPACES}" if done.returncode > 0 else None


def require() -> None:
    if reason := problem():
        raise ServerError("sandbox_unavailable", f"This needs a sandbox, but {reason}")


def command_line(file: IO[bytes], options: Sequence[str], command: Sequence[str]) -> list[str]:
    """Bubblewrap's, which must inherit the empty `file`.

    The options travel in that file. They hold the server's environment, which must neither
    show in a process list nor act on bubblewrap itself, as LD_PRELOAD would.
    """
    if (program := _bubblewrap()) is None:
        raise ServerError(
            "sandbox_unavailable",
            "This needs a sandbox, which needs Linux and bubblewrap (bwrap)",
            remedy="Install the bubblewrap package, or take sandbox and network out of the entry.",
        )
    if any("\0" in option for option in options):
        raise ValueError("a name or a value holds a NUL character")
    file.write(b"".join(os.fsencode(option) + b"\0" for option in options))
    file.seek(0)
    return [program, "--args", str(file.fileno()), "--", *command]


def limited(command: Sequence[str], limits: Limits) -> list[str]:
    """The limits are set inside, where Linux counts the sandbox's processes alone."""
    if sys.platform != "linux" or not (program := shutil.which("prlimit", path=os.defpath)):
        return list(command)
    import resource

    wanted = [("data", resource.RLIMIT_DATA, limits.sandbox_memory_bytes)]
    if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= _COUNTS_BY_NAMESPACE:
        wanted.append(("nproc", resource.RLIMIT_NPROC, limits.sandbox_processes))
    options = []
    for name, kind, limit in wanted:
        ours = resource.getrlimit(kind)[1]  # It cannot be raised.
        options.append(f"--{name}={limit if ours == resource.RLIM_INFINITY else min(limit, ours)}")
    return [program, *options, "--", *command]


def _bubblewrap() -> str | None:
    path = os.pathsep.join([*FOLDERS, os.environ.get("PATH", "")])
    return shutil.which("bwrap", path=path) if sys.platform == "linux" else None
