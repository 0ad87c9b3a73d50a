"""lockgate.lock: pins in a form that a team can review and share.

1. The same pins give the same bytes: keys are sorted, and there are no times or user names.
2. What a reviewer reads is what is enforced. Digests are computed from the definitions and not
   stored, no key may appear twice, and invisible characters are written as escapes.
3. It holds no secret and no folder of this computer, yet a change to either is still a change.
"""

import json
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct, field
from msgspec.structs import asdict

from lockgate.model import hosts
from lockgate.model.code import Tree
from lockgate.model.permissions import VARIABLE, Permissions
from lockgate.model.pin import INSTRUCTIONS, Approved, Level, Pin
from lockgate.protocol import wire
from lockgate.protocol.errors import ConfigError, RpcError
from lockgate.protocol.text import is_hidden
from lockgate.protocol.wire import Json
from lockgate.trust import definitions, diff
from lockgate.trust.portable import Portable, without_secrets
from lockgate.trust.state import old_defaults

VERSION = 2  # It adds `code`, pages, variants, `conditional`, `dropped` and `per_user = false`.

_OWN_DEPTH = 7  # Levels of the file above a definition.
_NOT_ASCII = re.compile(r"[^\n -~]")


class _Strict(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class LockedDefinition(_Strict, frozen=True, kw_only=True):
    definition: Json
    level: Level = "trusted"
    reviewed: bool = True
    scopes: tuple[str, ...] = ()
    conditional: bool = False
    variants: "tuple[LockedDefinition, ...]" = ()

    def approved(self) -> Approved:
        fields: Json = asdict(self) | {"variants": tuple(it.approved() for it in self.variants)}
        return Approved(**fields, digest=definitions.digest(self.definition))


class Locked(_Strict, frozen=True, kw_only=True):
    """One server's pin, without what is specific to this computer."""

    level: Level
    entry: Json
    folders: str | None = None  # The fingerprint of those that `entry` leaves out.
    origin: str | None = None
    tls: tuple[str, ...] = ()
    publisher: str | None = None  # The id of the key that signed it.
    definitions: dict[str, LockedDefinition] = field(default_factory=dict)
    dropped: tuple[str, ...] = ()
    code: Tree | None = None
    permissions: Permissions | None = None

    @classmethod
    def of(cls, pin: Pin, entry: Portable, before: "Locked | None" = None) -> "Locked":
        """An entry that is as it was `before` keeps its spelling, whoever locks it again, unless
        that spelling shows a secret."""
        same = before if before and before.folders == entry.folders(before.entry) else None
        locked = msgspec.convert(pin.definitions, dict[str, LockedDefinition], from_attributes=True)
        return cls(
            level=pin.level,
            entry=same.entry if same else entry.fields,
            folders=same.folders if same else entry.folders(entry.fields),
            origin=pin.origin,
            tls=tuple(sorted(pin.tls)),
            publisher=pin.signature.key_id if pin.signature else None,
            dropped=pin.dropped,
            code=pin.code,
            permissions=pin.permissions,
            definitions=locked,
        )

    def changes(self, entry: Portable) -> list[diff.Edit]:
        """How an entry differs. Whose folders it names depends on where it is read."""
        if entry.matches(self.entry, self.folders):
            return []
        return diff.words(without_secrets(self.entry), entry.fields)

    def approved(self) -> dict[str, Approved]:
        return {key: one.approved() for key, one in self.definitions.items()}


class _Document(_Strict, frozen=True, kw_only=True):
    lockfile_version: int
    servers: dict[str, Locked]


def dumps(servers: Mapping[str, Locked]) -> str:
    # A file that needs nothing new stays readable for colleagues who have yet to upgrade.
    version = VERSION if any(map(_needs_version_2, servers.values())) else 1
    document = wire.builtins(_Document(lockfile_version=version, servers=dict(servers)))
    text = wire.show(document, indent=2, sort_keys=True)
    return (
        _NOT_ASCII.sub(lambda m: json.dumps(m[0])[1:-1] if is_hidden(m[0]) else m[0], text) + "\n"
    )


def loads(text: str, source: str, max_depth: int) -> dict[str, Locked]:
    if conflict := re.search(r"^<{7} ", text, re.MULTILINE):
        line = text.count("\n", 0, conflict.start()) + 1
        raise _invalid(source, f"line {line} begins an unresolved merge conflict")
    try:
        document = wire.loads(text.encode(), max_depth + _OWN_DEPTH, exact=True)
        json.loads(text, object_pairs_hook=_refuse_twins)
        version = document.get("lockfile_version") if type(document) is dict else None
        if type(version) is int and not 1 <= version <= VERSION:
            problem = f"{source} has version {version}, and this Lockgate reads up to {VERSION}"
            raise ConfigError("lock_unsupported", problem, remedy="Upgrade Lockgate.")
        servers = msgspec.convert(document, _Document).servers
        for locked in servers.values():
            _check_grants(locked.permissions or Permissions())
    except (RpcError, ValueError) as error:
        raise _invalid(source, str(error)) from None
    for name, locked in servers.items():
        for key, one in locked.definitions.items():
            if not all(_is_key_of(key, it.definition) for it in (one, *one.variants)):
                raise _invalid(source, f"{name}'s {key} holds the definition of something else")
    return servers


def _needs_version_2(locked: Locked) -> bool:
    if locked.permissions is not None or old_defaults(locked.entry):
        return True
    if locked.code or locked.dropped or locked.entry.get("per_user") is False:
        return True
    return any(
        key.startswith("page:") or it.variants or it.conditional
        for key, it in locked.definitions.items()
    )


def _check_grants(granted: Permissions) -> None:
    """A file holds no more than `lockgate grant` would take. Raises ValueError."""
    for host in () if isinstance(granted.network, bool) else granted.network:
        hosts.parse(host)
    odd = [it for it in (*granted.write, *granted.read) if not (it and it.isprintable())]
    if odd := odd or [it for it in granted.variables if not VARIABLE.fullmatch(it)]:
        raise ValueError(f"{odd[0][:300]!r} cannot be granted")


def _is_key_of(key: str, definition: Json) -> bool:
    kind, name = definitions.split(key)
    if kind in definitions.KINDS:
        return definition.get(definitions.KINDS[kind][1]) == name
    if kind == "page":
        return definition.get("uri") == name
    return key == INSTRUCTIONS and type(definition.get("instructions")) is str


def _refuse_twins(pairs: list[tuple[str, Any]]) -> None:
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {name!r} appears twice in one object")


def _invalid(source: str, problem: str) -> ConfigError:
    remedy = "Restore it, or delete it and run `lockgate lock`."
    return ConfigError("lock_invalid", f"{source}: {problem}", remedy=remedy)
