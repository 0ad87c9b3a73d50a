"""What a child is started with: its environment, its program and, on Windows, its command line."""

import ntpath
import os
from collections.abc import Callable, Mapping, Sequence

from lockgate.protocol import lazy

CERTIFICATES = (
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
    *("NODE_EXTRA_CA_CERTS", "NPM_CONFIG_CAFILE", "PIP_CERT"),
)
# What programs need in order to run. Anything else, such as a cloud's keys, must be declared.
_INHERITED = frozenset(
    """
    PATH HOME USER LOGNAME SHELL TERM TZ LANG LANGUAGE TMPDIR TEMP TMP
    XDG_CACHE_HOME XDG_CONFIG_HOME XDG_DATA_HOME XDG_STATE_HOME XDG_RUNTIME_DIR
    DISPLAY WAYLAND_DISPLAY XAUTHORITY
    HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY
    NPM_CONFIG_REGISTRY PIP_INDEX_URL PIP_EXTRA_INDEX_URL
    UV_INDEX UV_INDEX_URL UV_DEFAULT_INDEX UV_EXTRA_INDEX_URL UV_NATIVE_TLS
    APPDATA LOCALAPPDATA PROGRAMDATA PROGRAMFILES PROGRAMFILES(X86) COMSPEC PATHEXT
    HOMEDRIVE HOMEPATH USERNAME USERPROFILE SYSTEMDRIVE SYSTEMROOT WINDIR PROCESSOR_ARCHITECTURE
    """.split()  # noqa: SIM905
).union(CERTIFICATES)
_UNQUOTABLE = lazy.regex(r'[%"\r\n]')  # cmd.exe acts on these even between quotes.


def environment(
    parent: Mapping[str, str], declared: Mapping[str, str], *, windows: bool = False
) -> dict[str, str]:
    inherited = {
        name: value
        for name, value in parent.items()
        if name.upper() in _INHERITED or name.startswith("LC_")
    }
    merged = {**inherited, **declared}
    return {name.upper(): value for name, value in merged.items()} if windows else merged


def find_posix(program: str, env: Mapping[str, str], cwd: str) -> str | None:
    folders = [""] if "/" in program else filter(None, env.get("PATH", os.defpath).split(":"))
    paths = (os.path.normpath(os.path.join(cwd, folder, program)) for folder in folders)  # noqa: PTH118
    return next((p for p in paths if os.path.isfile(p) and os.access(p, os.X_OK)), None)  # noqa: PTH113


def find_windows(
    program: str, env: Mapping[str, str], cwd: str, is_file: Callable[[str], bool]
) -> str | None:
    """As a terminal would, but a bare name is never looked for in the working folder."""
    suffixes = [s for s in env.get("PATHEXT", ".COM;.EXE;.BAT;.CMD").lower().split(";") if s]
    # Without a suffix a file is no program: next to npx.cmd is npx, a script for a POSIX shell.
    names = [program] if program.lower().endswith(tuple(suffixes)) else []
    names += [program + suffix for suffix in suffixes]
    on_path = [folder.strip('"') for folder in env.get("PATH", "").split(";") if folder]
    folders = [""] if ntpath.dirname(program) else on_path
    paths = (ntpath.normpath(ntpath.join(cwd, f, name)) for f in folders for name in names)
    return next(filter(is_file, paths), None)


def is_batch(path: str) -> bool:
    return path.lower().rstrip(". ").endswith((".bat", ".cmd"))


def batch_line(command: Sequence[str]) -> str:
    """A command line for cmd.exe. Raises ValueError for an argument that no quoting protects."""
    quoted = []
    for position, argument in enumerate(command):
        if found := _UNQUOTABLE.search(argument):
            raise ValueError(
                f"argument {position} holds {found[0]!r}, which cannot be quoted for a batch"
                " script; pass the value in env instead"
            )
        final_slashes = len(argument) - len(argument.rstrip("\\"))
        quoted.append('"' + argument + "\\" * final_slashes + '"')
    return " ".join(quoted)
