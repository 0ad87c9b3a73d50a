"""Finding the secrets that people write straight into an entry, so that they can be kept in the
store and out of files and listings.

Only a whole value that plainly is a credential moves: what moves is not shown at approval, so a
command must not be able to hide there.
"""

import re
from collections.abc import Callable, Mapping

from msgspec import structs

from lockgate.config.variables import Expander, escape, looks_secret, variables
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
_IN_URL = re.compile(r"(://[^/:@\s]*+:)([^/@\s]++)(?=@)|([?&]([\w.-]++)=)([^&#\s]+)")
_SCHEME = re.compile(r"(?:Bearer|Basic|Token) ", re.IGNORECASE)
_NOT_THE_SECRET = re.compile(r"(?:tokens|[_.-](?:file|path|dir|url|type|mode|method))$", re.I)


def extract(entry: Entry, keep: Keep) -> Entry:
    """The entry with each literal secret replaced by what `keep` gives for it."""

    def moved(hint: str, template: str) -> str:
        scheme = found[0] if (found := _SCHEME.match(template)) else ""
        value = template.removeprefix(scheme)
        if not value or variables(value):
            return template
        return scheme + keep(hint, Expander()(value))

    def within(hint: str, template: str) -> str:
        def part(match: re.Match[str]) -> str:
            if match[1]:
                return match[1] + moved(f"{hint}-password", match[2])
            return match[3] + moved(match[4], match[5]) if _is_secret(match[4]) else match[0]

        if _WELL_KNOWN.fullmatch(template):
            return moved(hint, template)
        return _IN_URL.sub(part, template) if re.fullmatch(r"\S+", template) else template

    def named(name: str, template: str) -> str:
        return moved(name, template) if _is_secret(name) else within(name, template)

    def argument(before: str, template: str) -> str:
        flag = before.startswith("--") and "=" not in before and not template.startswith("-")
        if flag and _is_secret(before) and re.fullmatch(r"(Bearer )?\S+", template):
            return moved(before.lstrip("-"), template)
        if re.search("[;|`()<>]", template):  # It may be a script.
            return template
        if pair := _ASSIGNMENT.fullmatch(template):
            name, value = pair[1] or pair[3], pair[2] or pair[4]
            return name + named(name.strip("-=: "), value)
        return within("argument", template)

    return structs.replace(
        entry,
        args=tuple(map(argument, ("", *entry.args), entry.args)),
        env={name: named(name, value) for name, value in entry.env.items()},
        url=entry.url and within("url", entry.url),
        headers={name: named(name, value) for name, value in entry.headers.items()},
        oauth=_oauth(entry, lambda secret: moved("client_secret", secret)),
    )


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
