"""Putting candidates into a lockgate.toml, with their secrets set aside for the store."""

import itertools
import re
from collections.abc import Collection, Hashable, Iterable, Mapping

from msgspec import structs

from lockgate.config.edit import ConfigDraft
from lockgate.config.variables import escape, templates, variables
from lockgate.discovery import literals
from lockgate.discovery.found import identity
from lockgate.model.candidate import Candidate
from lockgate.model.entry import Entry


class Additions:
    """Servers on their way into one file. Store `secrets` before saving the draft."""

    def __init__(self, draft: ConfigDraft, stored: Mapping[str, str], taken: Collection[str] = ()):
        self.draft = draft
        self.secrets: dict[str, str] = {}
        self.added: list[str] = []
        self._stored = stored
        self._taken = taken  # Names that another file declares.

    def add(
        self,
        candidate: Candidate,
        answers: Mapping[str, str],
        names: Iterable[str],
        *,
        reuse: bool = True,
    ) -> str:
        """The server's name in the file: that of an equal entry, else the first of `names` that
        is free, else the last with a number."""
        wanted = list(names)
        numbered = (f"{wanted[-1]}-{number}" for number in itertools.count(2))
        servers = self.draft.settings.servers
        free = (n for n in itertools.chain(wanted, numbered) if n not in (*servers, *self._taken))
        name, secrets = next(free), dict[str, str]()
        entry = entry_for(candidate, answers, name, {**self._stored, **self.secrets}, secrets)
        same = self._essence(entry, secrets)
        for known, other in servers.items():
            usable = (reuse or known in wanted) and other.enabled and known not in self._taken
            if usable and self._essence(other, {}) == same:
                return known
        self.draft.add_server(name, entry)
        self.secrets |= secrets
        self.added.append(name)
        return name

    def withdraw(self, name: str) -> list[str]:
        """Take back a server that was added here. Returns the secrets that only it needed."""
        entry = self.draft.settings.servers[name]
        self.draft.remove_server(name)
        self.added.remove(name)
        return [key for key in secrets_of(entry) if self.secrets.pop(key, None) is not None]

    def _essence(self, entry: Entry, new: Mapping[str, str]) -> Hashable:
        """What must agree for two editors to share an entry, whatever its secrets are called."""
        known = {**self._stored, **self.secrets, **new}
        entry = literals.restore(entry, known)
        off = frozenset(name for name, rule in entry.tools.items() if not rule.enabled)
        return identity(entry), entry.only_tools, off


def entry_for(
    candidate: Candidate,
    answers: Mapping[str, str],
    name: str,
    stored: Collection[str],
    secrets: dict[str, str],
) -> Entry:
    """The candidate's entry with the user's answers, and free of secrets: those are put in
    `secrets`, under names that `stored` does not have. An answer may be a variable."""

    def keep(hint: str, value: str) -> str:
        base = secret_prefix(name) + _slug(hint)
        keys = itertools.chain([base], (f"{base}-{number}" for number in itertools.count(2)))
        key = next(key for key in keys if key not in stored and key not in secrets)
        secrets[key] = value
        return f"${{secret:{key}}}"

    hidden = {one.name for one in candidate.inputs if one.secret}
    filled = {
        key: text if variables(text) else keep(key, text) if key in hidden else escape(text)
        for key, text in answers.items()
    }
    return structs.replace(literals.extract(candidate.entry(filled), keep), enabled=True)


def secret_prefix(server: str) -> str:
    """How the names of the secrets that were moved out of a server's entry begin."""
    return f"{_slug(server)}."


def _slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "-", text).strip("_-")[:50] or "secret"


def secrets_of(entry: Entry) -> set[str]:
    """The names of the stored secrets that an entry reads."""
    read = (name for _, template in templates(entry) for name in variables(template))
    return {name.removeprefix("secret:") for name in read if name.startswith("secret:")}
