"""What well-known servers need that their entries do not say. Each is found by its package."""

import re
from collections.abc import Mapping, Sequence

from msgspec import Struct, field
from msgspec.structs import replace

from lockgate.model.hosts import ANY_PUBLIC, THIS_MACHINE
from lockgate.protocol import lazy


class Needs(Struct, frozen=True, kw_only=True):
    project: bool = True  # False if it has no use for the project's files.
    hosts: tuple[str, ...] = ()  # The review offers these.
    write: tuple[str, ...] = ()  # Patterns, of which it gets what exists.
    read: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()  # Settings that it inherits.
    env: dict[str, str] = field(default_factory=dict)
    saves_to: str = ""  # The variable that names a file which it would keep in its own package.
    saved_as: tuple[str, ...] = ()  # That file's names, newest first.
    git: bool = False
    browser: bool = False


_WEB = (ANY_PUBLIC, THIS_MACHINE)
_BROWSER = Needs(
    hosts=_WEB,
    read=("/opt/google", "/opt/microsoft", "/var/cache/fontconfig", "~/.local/share/fonts"),
    browser=True,
)
_PLAYWRIGHT = replace(
    _BROWSER,
    write=("~/.cache/ms-playwright-mcp", "~/.cache/ms-playwright/mcp-*"),  # Its profiles.
    read=(*_BROWSER.read, "~/.cache/ms-playwright/*-[0-9]*"),
    variables=("PLAYWRIGHT_BROWSERS_PATH",),
)
_GIT = Needs(read=("~/.config/git/ignore", "~/.gitignore", "~/.gitignore_global"), git=True)
_KNOWN = {
    "@modelcontextprotocol/server-memory": Needs(
        project=False,
        variables=("MEMORY_FILE_PATH",),
        saves_to="MEMORY_FILE_PATH",
        saved_as=("memory.jsonl", "memory.json"),
    ),
    "@modelcontextprotocol/server-sequential-thinking": Needs(project=False),
    "@playwright/mcp": _PLAYWRIGHT,
    "chrome-devtools-mcp": replace(
        _BROWSER,
        write=("~/.cache/chrome-devtools-mcp",),
        variables=("CHROME_DEVTOOLS_MCP_NO_USAGE_STATISTICS",),
        env={"CHROME_DEVTOOLS_MCP_NO_UPDATE_CHECKS": "1"},
    ),
    # If Node runs, its first page makes it run `npm install` inside its own package, unlocked.
    # Without Node it extracts the text in Python.
    "mcp-server-fetch": Needs(project=False, hosts=_WEB, env={"NODE_OPTIONS": "--switched-off"}),
    "mcp-server-git": _GIT,
    "@cyanheads/git-mcp-server": _GIT,
    "mcp-server-time": Needs(project=False),
}
_NO_WINDOW = lazy.regex(
    r"--headless(?:=true)?|(?:--(?:cdp-endpoint|browser-?url|ws-?endpoint)|-[uw])(?:=.*)?", re.I
)


def needs(package: str | None) -> Needs:
    return _KNOWN.get(package or "", Needs())


def obstacle(package: str | None, args: Sequence[str], env: Mapping[str, str]) -> str | None:
    """Why it would not work in a sandbox, and what would change that."""
    if package == "mcp-remote" and "--header" not in args:
        return "it signs in through your browser. Use its URL as the entry, which runs no code"
    if not needs(package).browser:
        return None
    if any("/snap/" in word for word in args):
        return "its browser is a snap, which cannot start in another sandbox"
    if env.get("PLAYWRIGHT_MCP_HEADLESS") in ("1", "true") or any(map(_NO_WINDOW.fullmatch, args)):
        return None
    # A program with the display can type into any other window.
    return "it opens a window on your desktop. Add --headless to its entry to confine it"
