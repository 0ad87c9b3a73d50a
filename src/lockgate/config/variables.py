"""Expanding an entry's templates: once, in memory, and the same way for every source.

${NAME}  ${env:NAME}    an environment variable
${NAME:-default}        the default when it is unset or empty
${PWD}                  the folder that Lockgate was started in
${secret:NAME}          a secret in the store
${file:PATH}            a file's text
${SCHEME:NAME}          a secret from an addon, in the user's own file
$${                     a literal ${
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from io import StringIO
from pathlib import Path

import msgspec

from lockgate.config.files import read_text
from lockgate.model.entry import Entry
from lockgate.model.permissions import Permissions
from lockgate.model.secrets import find, find_in_command, is_secret, looks_secret
from lockgate.model.server import Declared, Target
from lockgate.protocol import lazy
from lockgate.protocol.errors import ConfigError
from lockgate.protocol.headers import HEADER_NAME

_VARIABLE = lazy.regex(  # Looking ahead for the closing brace keeps it linear.
    r"\$\$\{|\$\{(?=[^{}]*+\})(?:(env|secret|file):(?!-))?([^{}]+?)(?::-([^{}]*))?\}"
)
ADDON_SCHEME = lazy.regex(r"(?!(?:env|secret|file)$)[a-z][a-z0-9_-]*")
AddonSecrets = Mapping[str, str | ConfigError]  # By "SCHEME:NAME".
_TLS_FILES = ("ca_file", "client_cert", "client_key")
_OAUTH_TEMPLATES = ("client_id", "client_secret", "issuer", "private_key")


def escape(text: str) -> str:
    """A template that expands to exactly this text, for what a fetched document supplies."""
    return text.replace("${", "$${")


def variables(template: str) -> list[str]:
    """What a template reads, such as ["HOST", "secret:crm"]."""
    found = (match for match in _VARIABLE.finditer(template) if match[2])
    return [match[2] if match[1] in (None, "env") else f"{match[1]}:{match[2]}" for match in found]


def templates(entry: Entry) -> Iterator[tuple[str, str]]:
    """Each place in an entry that is expanded, with its template."""
    for name in ("command", "cwd", "env_file", "url", "sse_post_url", *_TLS_FILES):
        if value := getattr(entry, name):
            yield name, value
    yield from (("args", value) for value in entry.args)
    yield from (("roots", value) for value in entry.roots)
    yield from ((f"env.{name}", value) for name, value in entry.env.items())
    yield from ((f"headers.{name}", value) for name, value in entry.headers.items())
    for name in _OAUTH_TEMPLATES:
        if value := getattr(entry.oauth, name):
            yield f"oauth.{name}", value


def variables_of(entry: Entry) -> set[str]:
    return {name for _, template in templates(entry) for name in variables(template)}


class Expander:
    """Expands templates, and notes which values are secrets."""

    def __init__(
        self,
        folder: str = "",
        secrets: Mapping[str, str] | None = None,
        from_addons: AddonSecrets | None = None,
        *,
        redact: bool = False,
    ) -> None:
        self._folder = Path(folder)
        self._stored = secrets or {}
        self._from_addons = from_addons or {}
        self._redact = redact  # Leave secrets as their placeholders.
        self.secrets: set[str] = set()

    def __call__(self, template: str, name: str = "") -> str:
        """`name` is that of the variable, header or key which the template is the value of."""
        text = _VARIABLE.sub(lambda match: self._value(match, name), template)
        if "\0" in text:
            raise ConfigError("config_invalid", "A value holds a NUL character", stage="locate")
        self._note(text, name)
        return text

    def path(self, template: str) -> str:
        return os.path.normpath(self._folder / Path(self(template)).expanduser())

    def command(self, templates: Iterable[str]) -> tuple[str, ...]:
        words = tuple(map(self, templates))
        self.secrets.update(one.value for found in find_in_command(words) for one in found)
        return words

    def _note(self, text: str, name: str) -> None:
        # Also without its name: a connection string's password is a secret by itself.
        self.secrets.update(one.value for one in {*find(text.strip(), name), *find(text)})

    def _value(self, match: re.Match[str], place: str) -> str:
        source, name, default = match.groups()
        if name is None:
            return "${"
        provided = None if source else self._from_addons.get(name)
        if isinstance(provided, ConfigError):
            raise provided
        kept_apart = source in ("secret", "file") or provided is not None
        if self._redact and (kept_apart or looks_secret(place) or looks_secret(name)):
            return match[0]
        if provided is not None:
            value: str | None = provided
        elif source == "file":
            value = read_text(self._folder / Path(name).expanduser()).strip()
        elif name == "PWD" and source != "secret":
            value = str(Path.cwd())  # Editors leave the variable stale, and Windows has none.
        else:
            value = (self._stored if source == "secret" else os.environ).get(name)
        if not value and default is not None:
            return default
        if value is None:
            remedy = f"Set {name} in Lockgate's environment."
            if source == "secret":
                remedy = f"Run `lockgate secret set {name}`."
            elif ":" in name and not source:
                remedy = "An addon must resolve it, and does so only in your own lockgate.toml."
            raise ConfigError(
                "variable_unset", f"{match[0]} is not set", stage="locate", remedy=remedy
            )
        if value and (kept_apart or is_secret(place, value) or is_secret(name, value)):
            self.secrets.add(value)
        return value


def resolve(
    declared: Declared,
    secrets: Mapping[str, str],
    from_addons: AddonSecrets | None = None,
    *,
    redact: bool = False,
) -> Target:
    """Raises ConfigError, which disables this server alone."""
    entry = declared.entry
    expand = Expander(
        declared.folder, secrets, from_addons if declared.in_own_file else None, redact=redact
    )
    env = _read_env_file(expand.path(entry.env_file)) if entry.env_file else {}
    env |= entry.env
    headers = {k: expand(v, k).strip() for k, v in entry.headers.items()}
    for name, value in headers.items():
        if not HEADER_NAME.fullmatch(name) or not value.replace("\t", " ").isprintable():
            problem = f"The header {name!r} holds a character that a header cannot carry"
            raise ConfigError("config_invalid", problem, stage="locate")
    oauth = {
        name: expand(value, name)
        for name in _OAUTH_TEMPLATES
        if (value := getattr(entry.oauth, name))
    }
    network = True if entry.network is None else entry.network  # Until a pin says otherwise.
    return Target(
        declared=declared,
        command=expand.command((entry.command, *entry.args)) if entry.command else (),
        env={name: expand(value, name) for name, value in env.items()},
        cwd=expand.path(entry.cwd) if entry.cwd else declared.folder or None,
        roots=tuple(map(expand.path, entry.roots)),
        permissions=Permissions(network=network) if entry.needs_sandbox else None,
        url=expand(entry.url) if entry.url else "",
        sse_post_url=expand(entry.sse_post_url) if entry.sse_post_url else None,
        headers=headers,
        oauth=msgspec.structs.replace(entry.oauth, **oauth),
        ca_file=expand.path(entry.ca_file) if entry.ca_file else None,
        client_cert=expand.path(entry.client_cert) if entry.client_cert else None,
        client_key=expand.path(entry.client_key) if entry.client_key else None,
        secrets=frozenset(expand.secrets),
    )


def _read_env_file(path: str) -> dict[str, str]:

    from dotenv import dotenv_values

    values = dotenv_values(stream=StringIO(read_text(Path(path))), interpolate=False)
    return {name: escape(value) for name, value in values.items() if value is not None}
