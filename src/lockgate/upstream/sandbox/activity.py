"""Whether anything in a sandbox is at work. See proc_pid_status(5)."""

from pathlib import Path

_THREADS = 100  # Looking at more would hold up the event loop.
_FACTS = (b"State:", b"voluntary_ctxt_switches:")
_WAITING = (b"(sleeping)", b"(zombie)")


def is_at_rest(pid: int) -> bool:
    """Whether every thread of this process and its descendants waits. False if that is unknown.

    One look is not enough, since a thread may wake another that was looked at before it.
    """
    try:
        return (first := _sleepers(pid)) is not None and first == _sleepers(pid)
    except OSError:
        return False


def _sleepers(pid: int) -> dict[Path, bytes] | None:
    """Each thread, with how often it has gone to sleep. None if one is awake."""
    found: dict[Path, bytes] = {}
    pending = [str(pid)]
    while pending:
        for task in Path("/proc", pending.pop(), "task").iterdir():
            lines = (task / "status").read_bytes().splitlines()
            found[task] = b" ".join(it for it in lines if it.startswith(_FACTS))
            if len(found) > _THREADS or not any(it in found[task] for it in _WAITING):
                return None
            pending += (task / "children").read_text().split()
    return found
