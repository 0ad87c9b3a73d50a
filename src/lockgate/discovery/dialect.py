"""One entry of an editor's file, in Lockgate's own terms.

Real files borrow fields from each other, so every spelling is read in every file, and unknown
fields are ignored. Only what an Editor describes differs between them.
"""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from lockgate.config.limits import LINE_CHARACTERS
from lockgate.config.variables import escape, templates
from lockgate.discovery.editors import Editor
from lockgate.model.candidate import Candidate, Input, Source, input_name, inputs_in, placeholder
from lockgate.model.entry import Entry, OAuth, ToolRule, TransportChoice
from lockgate.model.secrets import looks_secret
from lockgate.protocol import lazy
from lockgate.protocol.text import reason
from lockgate.protocol.wire import Json, as_list

Scalar = str | bool | int | float | None

# Each field, with the other names that editors have for it. The first that is present wins.
_SPELLINGS = {
    "type": ("type", "transport", "transportType"),
    "url": ("httpUrl", "url", "serverUrl"),
    "env": ("env", "environment"),
    "env_file": ("envFile",),
    "headers": ("headers", "http_headers"),
    "oauth": ("oauth", "auth"),
    "only": ("includeTools", "enabled_tools"),
    "without": ("excludeTools", "disabled_tools", "disabledTools"),
}
REMOTE_KEYS = frozenset(
    {*_SPELLINGS["url"], *_SPELLINGS["headers"], *_SPELLINGS["oauth"]}
    | {"env_http_headers", "bearer_token_env_var", "authProviderType"}
)
# All that says how an entry starts. Only the editor reads the rest.
START_KEYS = REMOTE_KEYS | {*_SPELLINGS["type"], *_SPELLINGS["env"], "command", "args", "env_vars"}
_TRANSPORTS: dict[str, TransportChoice] = {
    "stdio": "auto",
    "local": "auto",
    "remote": "auto",
    "http": "auto",  # Several editors fall back to SSE under this name.
    "streamablehttp": "http",
    "sse": "sse",
}
# What Lockgate cannot do in the editor's place. Dropping one of these would change the server.
_UNSUPPORTED = {
    "headersHelper": "its headers come from a shell command",
    "sandboxEnabled": "it runs in the editor's own sandbox",
}
_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_VARIABLE = lazy.regex(
    rf"\$\{{(?P<inner>[^{{}}]+)\}}|\{{(?P<braces>(?:env|file):[^{{}}]+)\}}"
    rf"|\$(?P<bare>{_NAME})|%(?P<percent>{_NAME})%|\$\{{"
)
_WORKSPACE = ("workspaceFolder", "workspaceRoot", "CLAUDE_PROJECT_DIR")


class Fields(Struct):
    type: str = ""
    command: str | list[str] = ""
    args: list[Scalar] = []
    env: dict[str, Scalar] = {}
    env_vars: list[str | Json] = []
    env_file: str = ""
    cwd: str = ""
    url: str = ""
    headers: dict[str, Scalar] = {}
    env_http_headers: dict[str, str] = {}
    bearer_token_env_var: str = ""
    oauth: Json | bool | str = {}
    oauth_resource: str | None = None
    scopes: list[str] = []
    timeout: float | Json = 0
    tool_timeout_sec: float = 0
    only: list[str] | None = None
    without: list[str] = []


def candidate(raw: Any, editor: Editor, source: Source, inputs: Mapping[str, Input]) -> Candidate:
    """Never raises: an entry that cannot be used says why."""
    found = Candidate(name=source.name, sources=(source,), enabled=not is_disabled(raw))
    try:
        entry = _entry(read_fields(raw), editor, source)
        uses = input_uses(entry, inputs)
        if sum(len(it.default or "") for it in uses) > LINE_CHARACTERS:
            raise ValueError(f"its inputs add more than the limit of {LINE_CHARACTERS} characters")
    except ValueError as error:
        return msgspec.structs.replace(found, problem=reason(error))
    return msgspec.structs.replace(found, form=entry, inputs=tuple(dict.fromkeys(uses)))


def input_uses(entry: Entry, declared: Mapping[str, Input]) -> list[Input]:
    """The input behind each placeholder in an entry, with repeats."""
    names = (name for _, text in templates(entry) for name in inputs_in(text))
    return [declared.get(name) or Input(name, secret=looks_secret(name)) for name in names]


def is_disabled(raw: Any) -> bool:
    return type(raw) is dict and (raw.get("disabled") is True or raw.get("enabled") is False)


def declared_inputs(raw: Any) -> dict[str, Input]:
    """VS Code's `inputs`, by the name that their placeholders get."""
    inputs = {}
    for one in as_list(raw):
        if type(one) is dict and type(one.get("id")) is str:
            name, default, options = input_name(one["id"]), one.get("default"), one.get("options")
            options = as_list(options)
            inputs[name] = Input(
                name,
                description=str(one.get("description", "")),
                secret=one.get("password") is True or looks_secret(name),
                default=escape(default) if type(default) is str and default else None,
                choices=tuple(str(o.get("value") if type(o) is dict else o) for o in options),
            )
    return inputs


def split_command(line: str) -> list[str]:
    """A command line's words. A backslash stays, since here it is nearly always in a path."""
    if len(line) > LINE_CHARACTERS:
        raise ValueError(f"it is longer than the limit of {LINE_CHARACTERS} characters")
    words = shlex.shlex(line, posix=True)
    words.whitespace_split, words.commenters, words.escape = True, "", ""
    return list(words)


def command_words(fields: Fields) -> list[str]:
    command = fields.command
    if isinstance(command, str):
        command = command.strip()
        # Cursor takes a whole command line here. A path with a space in it is not one.
        is_line = not fields.args and re.match(r"[\w.-]+\s", command)
        command = split_command(command) if is_line else [command]
    return [*command, *(as_text(arg) for arg in fields.args if arg is not None)]


def has_variable(text: str, editor: Editor) -> bool:
    """Whether the editor, or the program after it, may fill something in."""
    kinds = ["inner", *(it for it in ("braces", "bare") if it in editor.syntax)]
    kinds += ["percent"] if "bare" in kinds and os.name == "nt" else []
    return any(match[kind] for match in _VARIABLE.finditer(text) for kind in kinds)


def passed_names(fields: Fields) -> list[str]:
    """The variables that Codex is asked to pass on."""
    return [it if isinstance(it, str) else str(it.get("name")) for it in fields.env_vars]


def transport_of(fields: Fields, editor: Editor) -> TransportChoice | None:
    """None for a local server. Raises ValueError for an entry that is neither."""
    kind = re.sub("[-_]", "", fields.type.lower())
    if kind and kind not in _TRANSPORTS:
        raise ValueError(f"Lockgate does not speak the transport {fields.type!r}")
    if fields.command and fields.url and not kind:
        raise ValueError("it has both `command` and `url`, and no `type` to choose between them")
    if fields.url and kind not in ("stdio", "local"):
        return _TRANSPORTS[kind] if kind else editor.untyped_url
    if not fields.command:
        raise ValueError("it has neither `command` nor `url`: only its editor can start it")
    return None


def read_fields(raw: Any) -> Fields:
    if type(raw) is not dict:
        raise ValueError("the entry is not an object")
    raw = {key: value for key, value in raw.items() if value is not None}
    if type(raw.get("transport")) is dict:  # Cline's command line
        raw |= raw.pop("transport")
    if type(inner := raw.get("command")) is dict:  # Zed, at first
        raw |= {**inner, "command": inner.get("path")}
    for key, problem in _UNSUPPORTED.items():
        if raw.get(key):
            raise ValueError(f"{problem} (`{key}`)")
    if "httpUrl" in raw:
        raw["type"] = "streamable-http"
    if type(tools := raw.get("tools")) is list and "*" not in tools:  # Copilot
        raw["includeTools"] = tools
    for name, spellings in _SPELLINGS.items():
        values = [raw[key] for key in spellings if raw.get(key) is not None]
        raw.pop(name, None)
        if values:
            raw[name] = values[0]
    return msgspec.convert({k: v for k, v in raw.items() if v is not None}, Fields, strict=False)


def _entry(fields: Fields, editor: Editor, source: Source) -> Entry:
    transport, translate = transport_of(fields, editor), Translator(editor, source)
    entry = _remote(fields, translate, transport) if transport else _local(fields, translate)
    # Gemini CLI takes `echo(text)` for the tool `echo`.
    only = fields.only and [name.partition("(")[0] for name in fields.only]
    timeout, unit = fields.timeout, editor.timeout_unit
    if isinstance(timeout, dict):  # OpenCode 2
        timeout, unit = msgspec.convert(timeout.get("execution", 0), float), 0.001
    seconds = fields.tool_timeout_sec or timeout * unit
    return msgspec.structs.replace(
        entry,
        timeout=seconds if 0 < seconds <= 10**9 else None,
        only_tools=None if only is None else tuple(only),
        tools={name: ToolRule(enabled=False) for name in fields.without},
    )


def _local(fields: Fields, translate: "Translator") -> Entry:
    command, *args = command_words(fields)
    env = {name: f"${{{name}:-}}" for name in passed_names(fields) if re.fullmatch(_NAME, name)}
    env |= translate.table(fields.env)
    return Entry(
        command=translate(command),
        args=tuple(translate(arg, own=fields.env) for arg in args),
        env=env,
        env_file=translate(fields.env_file) or None,
        cwd=translate(fields.cwd) or None,
    )


def _remote(fields: Fields, translate: "Translator", transport: TransportChoice) -> Entry:
    url = translate(fields.url.strip())
    if not url.lower().startswith(("http://", "https://", "${")):
        raise ValueError("its `url` is not an http:// or https:// URL")
    headers = translate.table(fields.headers)
    headers |= {name: translate(f"${{env:{var}}}") for name, var in fields.env_http_headers.items()}
    if fields.bearer_token_env_var:
        headers["Authorization"] = translate(f"Bearer ${{env:{fields.bearer_token_env_var}}}")
    given = fields.oauth if isinstance(fields.oauth, dict) else {}
    given = {key.lower().replace("_", ""): value for key, value in given.items()}
    scopes = given.get("scopes") or given.get("scope") or fields.scopes
    redirect = urlsplit(str(given.get("redirecturi") or ""))
    audience = " ".join(map(str, as_list(given.get("audiences"))))
    oauth = {
        "client_id": given.get("clientid") and translate(as_text(given["clientid"])),
        "client_secret": given.get("clientsecret") and translate(as_text(given["clientsecret"])),
        "scopes": scopes.split() if type(scopes) is str else scopes,
        "issuer": given.get("issuer") and translate(as_text(given["issuer"])),
        "authorize_params": audience and {"audience": audience},
        "redirect_host": redirect.hostname,
        "redirect_port": given.get("callbackport") or redirect.port,
        "redirect_path": redirect.path,
        "resource": fields.oauth_resource,
    }
    entry = Entry(
        url=url,
        transport=transport,
        headers=headers,
        auth="none" if fields.oauth is False else None,
    )
    oauth = {key: value for key, value in oauth.items() if value}
    return msgspec.structs.replace(entry, oauth=msgspec.convert(oauth, OAuth)) if oauth else entry


def as_text(value: Any) -> str:
    return str(value).lower() if type(value) is bool else str(value)


class Translator:
    """From an editor's text to a template. What is not a variable there stays literal here."""

    def __init__(self, editor: Editor, source: Source, workspace: str | None = None) -> None:
        """`workspace` is a template for the open folder. By default, it is the file's project."""
        self._workspace = workspace
        self._syntax = editor.syntax
        self._project = source.project
        self._folder = Path(source.place).parent

    def __call__(self, text: str, own: Mapping[str, Scalar] | None = None) -> str:
        """`own` is the entry's environment, where `text` is one of its arguments."""
        return _VARIABLE.sub(lambda match: self._variable(match, own or {}), text)

    def table(self, values: Mapping[str, Scalar]) -> dict[str, str]:
        return {name: self(as_text(value)) for name, value in values.items() if value is not None}

    def _variable(self, match: re.Match[str], own: Mapping[str, Scalar]) -> str:
        if inner := match["inner"]:
            # `--header Authorization:${AUTH}` with AUTH in `env` is for the program to expand.
            passed_on = "shell" in self._syntax and f"${{{inner}" in str(own.get(inner))
            if inner in own and not passed_on:
                return escape(match[0])
            return self._braced(inner) or escape(match[0])
        if match["braces"] and "braces" in self._syntax:
            kind, _, name = match["braces"].partition(":")
            return self._file(name) if kind == "file" else f"${{env:{name}:-}}"
        name = match["bare"] or (match["percent"] if os.name == "nt" else None)
        return f"${{{name}}}" if name and "bare" in self._syntax else escape(match[0])

    def _braced(self, inner: str) -> str | None:
        kind, _, name = inner.partition(":")
        if self._workspace and inner.partition(":-")[0] in _WORKSPACE:
            return self._workspace
        if inner in (*_WORKSPACE, "workspaceFolderBasename"):
            if not self._project:
                raise ValueError(f"${{{inner}}} follows the project that the editor has open")
            return escape(self._project if inner in _WORKSPACE else Path(self._project).name)
        if inner == "userHome":
            return escape(str(Path.home()))
        if inner in ("pathSeparator", "/"):
            return os.sep
        if kind == "env" or re.fullmatch(rf"{_NAME}(:-.*)?", inner):
            return f"${{{inner}}}"
        if kind in ("input", "config", "command", "workspaceFolder"):
            return placeholder(input_name(name))  # The editor knows it; here the user is asked.
        return self._file(name) if kind == "file" and "file" in self._syntax else None

    def _file(self, name: str) -> str:
        return f"${{file:{name if name.startswith('~') else self._folder / name}}}"
