"""Finding the secrets that people write straight into an entry, so that they can be kept in the
store and out of files and listings.

Only a whole value that plainly is a credential moves: what moves is not shown at approval, so a
command must not be able to hide there.
"""

import re
from collections.abc import Callable, Mapping

from msgspec import structs

from lockgate.config.variables import URL_PASSWORD, Expander, escape, looks_secret, variables
from lockgate.model.entry import Entry, OAuth

# Takes a hint at the secret's purpose and its value; gives the template that stands for it.
Keep = Callable[[str, str], str]

_WELL_KNOWN = re.compile(
    r"(?:gh[pousr]_|github_pat_|glpat-|sk-|[sr]k_live_|xox[abp]-|AKIA|AIza|ntn_|eyJ)[\w.-]{16,}"
)
_WORD = r"[\w.~+/=:@%-]+"
_ASSIGNMENT = re.compile(
    rf"(--[\w.-]++=)(\S+)|([\w.-]++(?:=|:(?!//) ?))((?:Bearer |Basic )?{_WORD})"
)
# Each _IN_ pattern gives what comes before a value, the value's name, and the value.
_IN_QUERY = re.compile(r"([?&]([\w.-]++)=)([^&#\s]+)")
_IN_JSON = re.compile(rf'("([\w.-]++)"\s*+:\s*+")((?:Bearer |Basic )?{_WORD})(?=")')
# Host=db;User Id=me;Password=...
_CONNECTION_STRING = re.compile(r"[\w ]++=[^;`$|&<>]*+(?:;[\w ]++=[^;`$|&<>]*+)++;?")
_IN_CONNECTION_STRING = re.compile(r"((?:^|;) ?(\w++)=)([^;\s]++)(?=;|$)")
_SCHEME = re.compile(r"(?:Bearer|Basic|Token) ", re.IGNORECASE)
_NOT_THE_SECRET = re.compile(r"(?:tokens|[_.-](?:file|path|dir|url|type|mode|method))$", re.I)


def extract(entry: Entry, keep: Keep) -> Entry:
    """The entry with each literal secret replaced by what `keep` gives for it."""
    it = _Extractor(keep)
    return structs.replace(
        entry,
        args=tuple(map(it.argument, ("", *entry.args), entry.args)),
        env={name: it.named(name, value) for name, value in entry.env.items()},
        url=entry.url and it.within("url", entry.url),
        headers={name: it.named(name, value) for name, value in entry.headers.items()},
        oauth=_oauth(entry, lambda secret: it.whole("client_secret", secret)),
    )


class _Extractor:
    def __init__(self, keep: Keep) -> None:
        self._keep = keep

    def whole(self, hint: str, template: str) -> str:
        scheme = found[0] if (found := _SCHEME.match(template)) else ""
        value = template.removeprefix(scheme)
        if not value or variables(value):
            return template
        return scheme + self._keep(hint, Expander()(value))

    def named(self, name: str, template: str) -> str:
        return self.whole(name, template) if _is_secret(name) else self.within(name, template)

    def argument(self, before: str, template: str) -> str:
        flag = before.startswith("--") and "=" not in before and not template.startswith("-")
        if flag and _is_secret(before) and re.fullmatch(r"(Bearer )?\S+", template):
            return self.whole(before.lstrip("-"), template)
        if _CONNECTION_STRING.fullmatch(template):
            return self.within("argument", template)
        if re.search("[;|`()<>]", template):  # It may be a script.
            return template
        if pair := _ASSIGNMENT.fullmatch(template):
            name, value = pair[1] or pair[3], pair[2] or pair[4]
            return name + self.named(name.strip("-=: "), value)
        return self.within("argument", template)

    def within(self, hint: str, template: str) -> str:
        if _WELL_KNOWN.fullmatch(template):
            return self.whole(hint, template)
        if template.startswith("{"):
            return _IN_JSON.sub(self._member, template)
        if _CONNECTION_STRING.fullmatch(template):
            return _IN_CONNECTION_STRING.sub(self._member, template)
        if not re.fullmatch(r"\S+", template):
            return template
        template = URL_PASSWORD.sub(lambda m: m[1] + self.whole(f"{hint}-password", m[2]), template)
        return _IN_QUERY.sub(self._member, template)

    def _member(self, match: re.Match[str]) -> str:
        before, name, value = match.groups()
        return before + self.whole(name, value) if _is_secret(name) else match[0]


def restore(entry: Entry, secrets: Mapping[str, str]) -> Entry:
    """The reverse of `extract`, for comparing entries in memory."""

    def filled(template: str) -> str:
        return re.sub(r"\$\{secret:([^{}]+)\}", lambda m: escape(secrets.get(m[1], m[1])), template)

    return structs.replace(
        entry,
        args=tuple(map(filled, entry.args)),
        env={name: filled(value) for name, value in entry.env.items()},
        url=entry.url and filled(entry.url),
        headers={name: filled(value) for name, value in entry.headers.items()},
        oauth=_oauth(entry, filled),
    )


def masked(entry: Entry) -> Entry:
    return extract(entry, lambda hint, value: "***")


def _oauth(entry: Entry, change: Callable[[str], str]) -> OAuth:
    secret = entry.oauth.client_secret
    return structs.replace(entry.oauth, client_secret=change(secret)) if secret else entry.oauth


def _is_secret(name: str) -> bool:
    return looks_secret(name) and not _NOT_THE_SECRET.search(name)
