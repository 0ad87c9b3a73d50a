"""A child and all that it starts, grouped so that they end when Lockgate does.

On Windows the group is a Job Object, which the system kills when its last handle closes. Elsewhere
it is a process group, and one small shell watches all of them: it reads their numbers from a
pipe, and kills them when the pipe closes, which happens however Lockgate ends.

A sandbox gets KILL at once. While it starts, --die-with-parent does not work yet
(containers/bubblewrap#633), its first process ignores TERM, and that process soon leaves the group.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading

if sys.platform == "win32":
    import ctypes
    from ctypes import wintypes

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.CreateJobObjectW.restype = _kernel.OpenProcess.restype = wintypes.HANDLE
    _EXTENDED_LIMITS = 9  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION, whose flags are at byte 16.
    _LIMITS_BYTES = 144 if ctypes.sizeof(ctypes.c_void_p) == 8 else 112
    _KILL_ON_JOB_CLOSE = 0x2000
    _SET_QUOTA_AND_TERMINATE = 0x0101

    class Group:
        def __init__(self, pid: int, *, confined: bool) -> None:
            self._job = wintypes.HANDLE(_kernel.CreateJobObjectW(None, None))
            limits = (wintypes.DWORD * (_LIMITS_BYTES // 4))(0, 0, 0, 0, _KILL_ON_JOB_CLOSE)
            process = wintypes.HANDLE(_kernel.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, pid))
            try:
                if not (
                    _kernel.SetInformationJobObject(
                        self._job, _EXTENDED_LIMITS, limits, _LIMITS_BYTES
                    )
                    and _kernel.AssignProcessToJobObject(self._job, process)
                ):
                    error = ctypes.WinError(ctypes.get_last_error())
                    self.kill()
                    raise error
            finally:
                _kernel.CloseHandle(process)

        def terminate(self) -> bool:
            """Windows has no SIGTERM, so there is nothing to wait for."""
            return False

        def exists(self) -> bool:
            return False

        def kill(self) -> None:
            _kernel.CloseHandle(self._job)

else:
    _WATCH = """
        while read -r line; do groups=$line; done
        [ -n "$groups" ] || exit 0
        for group in $groups; do kill -s "${group%:*}" -- "-${group#*:}"; done
        sleep 1
        for group in $groups; do kill -s KILL -- "-${group#*:}"; done
    """

    class _Watchdog:
        """Runs only while there is a group to watch."""

        def __init__(self) -> None:
            self._groups: set[str] = set()  # Each is its first signal, a colon and its number.
            self._shell: subprocess.Popen[bytes] | None = None
            self._lock = threading.Lock()  # Hosts may run on several threads.

        def update(self, group: str, *, watched: bool) -> None:
            with self._lock:
                (self._groups.add if watched else self._groups.discard)(group)
                if self._shell and (not self._groups or self._shell.poll() is not None):
                    with self._shell:
                        self._shell.kill()
                    self._shell = None
                if not self._groups:
                    return
                self._shell = self._shell or subprocess.Popen(
                    ["/bin/sh", "-c", _WATCH, "lockgate-watchdog"],
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    cwd="/",
                    env={"PATH": os.environ.get("PATH", "") + os.pathsep + os.defpath},
                    start_new_session=True,
                )
                assert self._shell.stdin
                with contextlib.suppress(BrokenPipeError):
                    self._shell.stdin.write(" ".join(self._groups).encode() + b"\n")

    _watchdog = _Watchdog()

    class Group:
        def __init__(self, pid: int, *, confined: bool) -> None:
            self._id, self._watched = pid, f"{'KILL' if confined else 'TERM'}:{pid}"
            _watchdog.update(self._watched, watched=True)

        def terminate(self) -> bool:
            """Ask the group to stop. Returns whether anything was left to ask."""
            return self._signal(signal.SIGTERM)

        def exists(self) -> bool:
            return self._signal(0)

        def kill(self) -> None:
            self._signal(signal.SIGKILL)
            _watchdog.update(self._watched, watched=False)

        def _signal(self, number: int) -> bool:
            try:
                os.killpg(self._id, number)
            except (ProcessLookupError, PermissionError):
                return False
            return True
