"""What people copy from a README: a command line, a JSON or TOML snippet, an install link."""

import base64
import re
from pathlib import PureWindowsPath
from urllib.parse import unquote, urlsplit

from lockgate.discovery import configs, dialect, documents
from lockgate.discovery.editors import UNKNOWN
from lockgate.model.candidate import Candidate, Source
from lockgate.protocol.errors import ConfigError
from lockgate.protocol.wire import Json, as_list

_LINK = re.compile(
    r"cursor://|vscode(-insiders)?:|https://(www\.)?cursor\.com/([\w-]+/)?install-mcp"
    r"|https://(insiders\.)?vscode\.dev/redirect"
)
_LAUNCHERS = {"npx", "bunx", "uvx", "uv", "dnx", "docker", "podman", "node", "deno", "bun", "cmd"}
_LAUNCHERS |= {"python", "python3", "pipx", "pnpm", "java", "dotnet", "run", "dlx", "tool", "/c"}
_TAKES_VALUE = {"-e", "--env", "-v", "--volume", "-p", "--python", "--with", "--from", "--name"}
_TAKES_VALUE |= {"--directory", "--project", "--mount", "--network", "--env-file", "--registry"}
_FILLER = {"mcp", "server", "www", "api", "index", "main"}


def is_link(text: str) -> bool:
    return bool(_LINK.match(text))


def is_snippet(text: str) -> bool:
    return bool(re.match(r'```|\{|//|/\*|"[^"\n]*"\s*:', text)) or "[mcp_servers." in text


def link(text: str) -> list[Candidate]:
    """A Cursor or VS Code install link."""
    raw = text.partition("?")[2]
    # Not parse_qs, which would turn Base64's plus signs into spaces.
    query = {key: unquote(value) for key, _, value in (p.partition("=") for p in raw.split("&"))}
    if query.get("url", "").startswith("vscode"):
        raw, text = query["url"].partition("?")[2], query["url"]
    try:
        payload = unquote(raw) if text.startswith("vscode") else query.get("config", "")
        if not payload.lstrip().startswith("{"):
            payload = base64.urlsafe_b64decode(payload.replace(" ", "+") + "==").decode()
        document = configs.parse(payload, "config")
        if inputs := query.get("inputs"):
            document |= configs.parse(f'{{"inputs": {inputs}}}', "inputs")
    except (ValueError, ConfigError) as error:
        why = error.message if isinstance(error, ConfigError) else error
        raise _unusable(f"The link's payload is not JSON, plain or in Base64 ({why})") from None
    return _servers(document, "the link", query.get("name"))


def snippet(text: str) -> list[Candidate]:
    """A whole config, its table of servers, one `"name": {...}` member, or one entry."""
    text = re.sub(r"\A```.*|```\Z", "", text.strip())
    if "[mcp_servers." in text:
        return _servers(configs.parse(text, "the snippet", toml=True), "the snippet")
    if text.lstrip().startswith('"'):
        text = f"{{{text}\n}}"
    return _servers(configs.parse(text, "the snippet"), "the snippet")


def command_line(line: str) -> Candidate:
    try:
        words = dialect.split_command(re.sub(r"\\\r?\n", " ", line).removeprefix("$ "))
    except ValueError as error:
        raise _unusable(f"The command line cannot be read: {error}") from None
    if operators := {"|", "||", "&&", ";", ">", "<"} & set(words):
        raise _unusable(f"No shell runs the command, so it cannot hold {min(operators)}")
    return command(words)


def command(words: list[str]) -> Candidate:
    """A program and its arguments, after any NAME=VALUE words."""
    start = next((n for n, word in enumerate(words) if not re.match(r"\w+=", word)), len(words))
    if start == len(words):
        raise _unusable("There is no command")
    if re.match(r"(claude|codex|gemini|opencode) mcp add|code --add-mcp", " ".join(words[start:])):
        raise _unusable(f"That adds a server to {words[start]}. Give only its command, URL or JSON")
    env = dict(word.split("=", 1) for word in words[:start])
    return _servers({"command": words[start:], "env": env}, "the command line")[0]


def url(text: str) -> Candidate:
    return _servers({"url": text}, "the command line")[0]


def short_name(name: str) -> str:
    """What to call a server that a registry or a card names, such as com.neon/mcp."""
    namespace, _, own = name.rpartition("/")
    return _tidy(own) or _tidy(namespace.rpartition(".")[2]) or "server"


def _servers(document: Json, place: str, name: str | None = None) -> list[Candidate]:
    source = Source("paste", place)
    if configs.is_entry(document) and "serverInfo" not in document:
        name = name or str(document.get("name") or _guess_name(document))
        document = {"servers": {name: document}, "inputs": document.get("inputs")}
    elif documents.is_manifest(document):
        return documents.saved(document, source)
    elif bare := {key: value for key, value in document.items() if configs.is_entry(value)}:
        document = {"servers": bare, "inputs": document.get("inputs")}
    tables = configs.tables(document, UNKNOWN, source)
    if found := [candidate for table in tables for candidate in table.candidates]:
        return found
    raise _unusable(f"{place.capitalize()} holds no server, other than Lockgate itself")


def _guess_name(entry: Json) -> str:
    if type(address := entry.get("url")) is str:
        try:
            host = urlsplit(address).hostname or ""
        except ValueError:
            return "server"
        if not re.search("[g-z]", host) and not re.search(r"\.[a-f]+$", host):  # An address.
            return "server"
        return next(filter(None, map(_tidy, reversed(host.split(".")[:-1] or [host]))), "server")
    program, args = entry.get("command"), entry.get("args")
    words = program if type(program) is list else str(program).split()
    words = [str(word) for word in (*words, *as_list(args))]
    for before, word in zip(["", *words], words, strict=False):
        launcher = word in _LAUNCHERS or PureWindowsPath(word).stem.lower() in _LAUNCHERS
        if not (launcher or word.startswith("-") or before in _TAKES_VALUE):
            *folders, last = re.split(r"[\\/]", word)
            last = re.split(r"[@:=\[]|\.(?:[cm]?js|ts|py|exe|jar|dll)$", last)[0]
            return _tidy(last) or _tidy(folders[-1] if folders else "") or "server"
    return "server"


def _tidy(text: str) -> str:
    return "-".join(w for w in re.findall("[a-z0-9]+", text.lower()) if w not in _FILLER)[:40]


def _unusable(problem: str) -> ConfigError:
    return ConfigError(
        "paste_invalid", problem, stage="locate", remedy="See `lockgate add --help`."
    )
