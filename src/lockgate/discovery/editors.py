"""The editors whose servers Lockgate can read and wrap, described as data.

In a path, `~` is the home folder, `{app}` the platform's folder for application settings,
`{xdg}` is ~/.config even on macOS, and any other `{NAME}` an environment variable. A path whose
variable is unset does not apply, and `*` stands for every folder that is there.
"""

import os
import re
import sys
from pathlib import Path
from typing import Literal

from msgspec import Struct

from lockgate.model.entry import TransportChoice
from lockgate.protocol.errors import ConfigError
from lockgate.protocol.wire import Json

Keys = tuple[str, ...]
# Beside ${NAME}, ${env:NAME}, ${NAME:-default} and ${input:ID}, which are read in every file:
# "shell" is ${NAME} expanded by the editor itself, "bare" $NAME and %NAME%, "file" ${file:PATH},
# and "braces" {env:NAME} and {file:PATH}.
Syntax = Literal["shell", "bare", "file", "braces"]


class Editor(Struct, frozen=True, kw_only=True):
    id: str
    title: str
    user_files: tuple[str, ...]  # A new one is made at the first whose folder exists.
    moves: bool = False  # It reads only the first of them that applies.
    project_files: tuple[str, ...] = ()
    # Where servers are kept in those files. New ones go under the first, unless another is in use.
    tables: tuple[Keys, ...] = (("mcpServers",),)
    syntax: tuple[Syntax, ...] = ()
    expands: bool = True  # False: it passes an entry's text to the program as it is.
    untyped_url: TransportChoice = "auto"
    timeout_unit: float = 1  # In seconds.
    merges: bool = False  # A project's entry is merged into the user's of that name, key by key.
    remote_type: str = ""  # Its `type` for Streamable HTTP, if it wants one.
    local: Json = {}  # What a local server's entry must hold beside its command.
    command_list: bool = False  # The program and its arguments are one list.
    env_key: str = "env"
    # What a local server inherits of the editor's environment.
    passes: Literal["all", "no_secrets", "little"] = "all"
    # How an entry asks for a variable: a template for `env`, or the key of a list of names.
    # None: the editor has no way.
    forward: str | None = "${env:NAME}"
    switches: str | None = None  # A file of {NAME: {"enabled": false}}, beside the user's.


_CODE_STORAGE = "{app}/Code/User/globalStorage"

EDITORS = {
    editor.id: editor
    for editor in (
        Editor(
            id="claude-desktop",
            title="Claude Desktop",
            user_files=(
                "{LOCALAPPDATA}/Packages/Claude_pzs8sxrjxfjjc/LocalCache/Roaming/Claude"
                "/claude_desktop_config.json",
                "{app}/Claude/claude_desktop_config.json",
            ),
            passes="little",
            forward=None,
            expands=False,
        ),
        Editor(
            id="claude-code",
            title="Claude Code",
            user_files=("{CLAUDE_CONFIG_DIR}/.claude.json", "~/.claude.json"),
            moves=True,
            remote_type="http",
            project_files=(".mcp.json",),
            syntax=("shell",),
            timeout_unit=0.001,
            forward="${NAME:-}",
            local={"type": "stdio"},
        ),
        Editor(
            id="cursor",
            title="Cursor",
            user_files=("~/.cursor/mcp.json",),
            project_files=(".cursor/mcp.json",),
        ),
        Editor(
            id="vscode",
            title="VS Code",
            user_files=(
                "{app}/Code/User/mcp.json",
                "{app}/Code - Insiders/User/mcp.json",
                "{app}/Code/User/profiles/*/mcp.json",
                "{app}/Code - Insiders/User/profiles/*/mcp.json",
                "~/.vscode-server/data/User/mcp.json",
                "{app}/Code/User/settings.json",
            ),
            project_files=(".vscode/mcp.json", ".vscode/settings.json"),
            tables=(("servers",), ("mcp", "servers")),
            remote_type="http",
            local={"type": "stdio"},
        ),
        Editor(
            id="copilot",
            title="Copilot",
            user_files=("{COPILOT_HOME}/mcp-config.json", "~/.copilot/mcp-config.json"),
            moves=True,
            remote_type="http",
            project_files=(".mcp.json",),
            syntax=("shell",),
            timeout_unit=0.001,
            forward="${NAME:-}",
            passes="little",
            local={"type": "stdio", "tools": ["*"]},
        ),
        Editor(
            id="windsurf",
            title="Windsurf",
            user_files=(
                "~/.codeium/windsurf/mcp_config.json",
                "~/.codeium/mcp_config.json",
                "{xdg}/devin/mcp_config.json",
            ),
            project_files=(".devin/mcp_config.json",),
            syntax=("file",),
        ),
        Editor(
            id="gemini",
            title="Gemini CLI",
            user_files=("{GEMINI_CLI_HOME}/.gemini/settings.json", "~/.gemini/settings.json"),
            moves=True,
            project_files=(".gemini/settings.json",),
            syntax=("shell", "bare"),
            timeout_unit=0.001,
            forward="${NAME}",  # Older versions know no default.
            passes="no_secrets",
            remote_type="http",
            switches="mcp-server-enablement.json",
        ),
        Editor(
            id="codex",
            title="Codex",
            user_files=("{CODEX_HOME}/config.toml", "~/.codex/config.toml"),
            moves=True,
            merges=True,
            passes="little",
            project_files=(".codex/config.toml",),
            tables=(("mcp_servers",),),
            forward="env_vars",
            expands=False,
            untyped_url="http",
        ),
        Editor(
            id="zed",
            title="Zed",
            user_files=("{APPDATA}/Zed/settings.json", "{xdg}/zed/settings.json"),
            project_files=(".zed/settings.json",),
            tables=(("context_servers",),),
            forward=None,
            expands=False,
            untyped_url="http",
        ),
        Editor(
            id="cline",
            title="Cline",
            user_files=(
                f"{_CODE_STORAGE}/saoudrizwan.claude-dev/settings/cline_mcp_settings.json",
                "~/.cline/data/settings/cline_mcp_settings.json",
            ),
            untyped_url="sse",
            remote_type="streamableHttp",
            passes="little",
        ),
        Editor(
            id="roo",
            title="Roo Code",
            user_files=(f"{_CODE_STORAGE}/rooveterinaryinc.roo-cline/settings/mcp_settings.json",),
            project_files=(".roo/mcp.json",),
            remote_type="streamable-http",
            passes="little",
        ),
        Editor(
            id="opencode",
            title="OpenCode",
            user_files=(
                "{XDG_CONFIG_HOME}/opencode/opencode.json",
                "{XDG_CONFIG_HOME}/opencode/opencode.jsonc",
                "~/.config/opencode/opencode.json",
                "~/.config/opencode/opencode.jsonc",
                "{OPENCODE_CONFIG}",
            ),
            project_files=(
                ".opencode/opencode.json",
                ".opencode/opencode.jsonc",
                "opencode.json",
                "opencode.jsonc",
            ),
            merges=True,
            remote_type="remote",
            tables=(("mcp",), ("mcp", "servers")),
            syntax=("braces",),
            timeout_unit=0,  # Its plain `timeout` is for starting, not for calls.
            local={"type": "local"},
            command_list=True,
            env_key="environment",
            forward="{env:NAME}",
        ),
    )
}

# A file or a snippet whose editor is not known. The unit of its `timeout` is not known either.
UNKNOWN = Editor(
    id="",
    title="an editor",
    user_files=(),
    tables=tuple(dict.fromkeys(table for editor in EDITORS.values() for table in editor.tables)),
    syntax=("braces",),
    timeout_unit=0,
)


def named(name: str) -> Editor:
    spelled = re.sub("[^a-z]", "", name.lower())
    for editor in EDITORS.values():
        if spelled in (editor.id.replace("-", ""), editor.title.lower().replace(" ", "")):
            return editor
    remedy = f"Choose from {', '.join(EDITORS)}."
    raise ConfigError("editor_unknown", f"There is no editor named {name}", remedy=remedy)


def owner(path: Path) -> tuple[Editor, Path | None]:
    """The editor that a file belongs to, found from its path, and its project if it has one."""
    for editor in EDITORS.values():
        if path in user_files(editor):
            return editor, None
    for editor in EDITORS.values():
        for name in editor.project_files:
            if path.match(name):
                return editor, path.parents[name.count("/")]
    return UNKNOWN, path.parent


def user_files(editor: Editor) -> list[Path]:
    paths: list[Path] = []
    for template in editor.user_files:
        head, star, rest = template.partition("*")
        if path := expand(head):
            paths += sorted(path.glob(star + rest)) if star else [path]
    return paths[:1] if editor.moves else list(dict.fromkeys(paths))


def project_files(editor: Editor, folder: Path) -> list[tuple[Path, Path]]:
    """The editor's files in the nearest folder at or above `folder` that has one, each with it."""
    for project in (folder, *folder.parents):
        paths = list(filter(os.path.isfile, (project / name for name in editor.project_files)))
        if not paths:
            continue
        own = {os.path.realpath(path) for path in map(expand, editor.user_files) if path}
        if found := [(path, project) for path in paths if os.path.realpath(path) not in own]:
            return found
    return []


def expand(template: str) -> Path | None:
    first, _, rest = template.partition("/")
    root = _folder(first.strip("{}"))
    return Path(root, rest).absolute() if root else None


def _folder(name: str) -> str | None:
    if name == "~":
        return str(Path.home())
    if name not in ("app", "xdg"):
        return os.environ.get(name)
    if sys.platform == "win32":
        return os.environ.get("APPDATA")
    if sys.platform == "darwin":
        return str(Path.home() / ("Library/Application Support" if name == "app" else ".config"))
    return os.environ.get("XDG_CONFIG_HOME") or str(Path.home() / ".config")
