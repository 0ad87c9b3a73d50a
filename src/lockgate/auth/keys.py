"""Callers' API keys.

- A key's secret is shown once. The store keeps its SHA-256, which suffices for 256 random bits.
- Every change is written in one transaction with its audit record.
- A known key is verified from memory; the store's events take a changed one out of every
  replica's memory.
"""

import hashlib
import hmac
import re
import secrets
import time
from collections.abc import Callable, Iterable
from typing import Protocol

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from lockgate.auth.users import BLOCK_CHANGED, BLOCKS
from lockgate.config.limits import DAY
from lockgate.model.caller import LOCAL_USER
from lockgate.model.record import Record
from lockgate.protocol.errors import ConfigError
from lockgate.protocol.wire import Json
from lockgate.store import RESYNC, Store, Table, Tx

PREFIX = "lg_"
_FORM = re.compile(PREFIX + r"([0-9a-f]{12})_[0-9a-f]{64}")
_SCOPE = re.compile(r"[!#-\[\]-~]{1,200}")  # RFC 6749, section 3.3.
_LONGEST = 36500 * DAY
_KEPT_AFTER_EXPIRY = 30 * DAY  # So that a listing explains why a key stopped working.


class ApiKey(Struct, frozen=True, kw_only=True):
    id: str
    hash: str
    name: str = ""
    user: str = LOCAL_USER
    # For a key that shares no consent with its user's others: its own id, which successors keep.
    holder: str = ""
    agent: str | None = None  # None: every server, and any agent.
    scopes: tuple[str, ...] | None = None  # None: every scope.
    sets_run: bool = False  # Whether its Lockgate-Run header counts.
    created: float
    expires: float | None = None
    replaced_by: str | None = None

    @property
    def expired(self) -> bool:
        return self.expires is not None and self.expires <= time.time()

    def public(self) -> Json:
        """What may be shown and logged."""
        return {k: v for k, v in msgspec.to_builtins(self).items() if k != "hash"}


KEYS = Table("api_key", ApiKey, announce=True)
_FIRST = Table("first_api_key", float)  # When one was made. It outlives every key.


class Log(Protocol):
    """What is needed of the audit log, which lies a layer above."""

    async def commit(self, record: Record, also: Callable[[Tx], None] | None = None) -> None: ...


class _NotFirst(Exception):
    pass


class ApiKeys:
    def __init__(self, store: Store, audit: Log) -> None:
        self._store = store
        self._audit = audit
        self._known: dict[str, tuple[ApiKey, bool]] = {}  # With whether its user is blocked.
        self._verified: dict[str, tuple[ApiKey, bool]] = {}  # The same, by their right secrets.
        topics = (KEYS.kind, BLOCK_CHANGED, RESYNC)
        self.close = store.subscribe_all(dict.fromkeys(topics, self._forget))

    async def verify(self, secret: str, *, even_blocked: bool = False) -> ApiKey | None:
        """The key with this secret, unless it is unknown, revoked, expired or a blocked user's."""
        # A lookup's time tells nothing of a secret: only texts of the same keyed hash are compared.
        if (found := self._verified.get(secret) or await self._find(secret)) is None:
            return None
        key, blocked = found
        return None if (blocked and not even_blocked) or key.expired else key

    async def _find(self, secret: str) -> tuple[ApiKey, bool] | None:
        if not (form := _FORM.fullmatch(secret)):
            return None
        # Held across the await: a key read before a revocation goes into the discarded dicts.
        known, verified = self._known, self._verified
        found = known.get(form[1]) or await self._store.read(lambda tx: _read(tx, form[1]))
        if found is None:
            return None
        known[form[1]] = found
        if not hmac.compare_digest(found[0].hash, _hash(secret)):
            return None
        return verified.setdefault(secret, found)

    async def list(self) -> list[ApiKey]:
        """Oldest first."""
        return sorted((await self._store.items(KEYS)).values(), key=lambda key: key.created)

    async def create(
        self,
        *,
        name: str = "",
        user: str = LOCAL_USER,
        separate: bool = False,
        agent: str | None = None,
        scopes: Iterable[str] | None = None,
        sets_run: bool = False,
        expires: float | None = None,
        by: str = LOCAL_USER,
    ) -> tuple[ApiKey, str]:
        """A new key, and its secret. A `separate` one is a caller of its own."""
        key, secret = _mint()
        key = replace(key, name=name, user=user, agent=agent, sets_run=sets_run, expires=expires)
        key = replace(key, scopes=None if scopes is None else tuple(sorted(set(scopes))))
        key = replace(key, holder=key.id if separate else "")
        _validate(key)

        def write(tx: Tx) -> None:
            tx.add(_FIRST, "", key.created)
            _put(tx, key)

        await self._commit("key_created", key, by, write)
        return key, secret

    async def first(self, *, expires: float | None = None) -> str | None:
        """The secret of a key for the machine's own user, if no key was ever made."""
        key, secret = _mint()
        key = replace(key, name="first key", expires=expires)

        def write(tx: Tx) -> None:
            if not tx.add(_FIRST, "", key.created):
                raise _NotFirst
            _put(tx, key)

        if await self._store.get(_FIRST, "") is not None:
            return None
        try:
            await self._commit("key_created", key, LOCAL_USER, write)
        except _NotFirst:
            return None
        return secret

    async def rotate(
        self, id: str, *, overlap: float = DAY, by: str = LOCAL_USER
    ) -> tuple[ApiKey, str]:
        """A successor with the same rights and lifetime. The old key works for `overlap` more
        seconds, and never past its own expiry."""
        old = await self._get(id)
        if not 0 <= overlap <= _LONGEST:
            raise ConfigError("key_invalid", "The overlap is between 0 and 100 years")
        fresh, secret = _mint()
        now = fresh.created
        expires = old.expires and now + (old.expires - old.created)
        new = replace(old, id=fresh.id, hash=fresh.hash, created=now, expires=expires)

        def write(tx: Tx) -> None:
            if (current := tx.get(KEYS, id)) is None:
                raise _unknown(id)
            if current.replaced_by:
                problem = f"The key {id} was already replaced by {current.replaced_by}"
                raise ConfigError("key_invalid", problem, remedy="Rotate that one.")
            ends = min(now + overlap, current.expires or float("inf"))
            _put(tx, replace(current, expires=ends, replaced_by=new.id))
            _put(tx, new)

        await self._commit("key_rotated", new, by, write, replaces=id)
        return new, secret

    async def revoke(self, id: str, *, by: str = LOCAL_USER) -> ApiKey:
        key = await self._get(id)

        def write(tx: Tx) -> None:
            if not tx.delete(KEYS, id):
                raise _unknown(id)

        await self._commit("key_revoked", key, by, write)
        return key

    async def _get(self, id: str) -> ApiKey:
        if (key := await self._store.get(KEYS, id)) is None:
            raise _unknown(id)
        return key

    async def _commit(
        self, outcome: str, key: ApiKey, by: str, write: Callable[[Tx], None], **detail: str
    ) -> None:
        record = Record(kind="config", caller=by, outcome=outcome, detail=key.public() | detail)
        await self._audit.commit(record, write)

    def _forget(self, _event: Json) -> None:
        self._known, self._verified = {}, {}


def default_scopes(user: str | None) -> tuple[str, ...] | None:
    """What a key holds when no scope is given: none for a named user, and else all."""
    return None if user in (None, LOCAL_USER) else ()


def _mint() -> tuple[ApiKey, str]:
    id = secrets.token_hex(6)
    secret = f"{PREFIX}{id}_{secrets.token_hex(32)}"
    return ApiKey(id=id, hash=_hash(secret), created=time.time()), secret


def _hash(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def _read(tx: Tx, id: str) -> tuple[ApiKey, bool] | None:
    key = tx.get(KEYS, id)
    return (key, tx.get(BLOCKS, key.user) is not None) if key else None


def _put(tx: Tx, key: ApiKey) -> None:
    tx.put(KEYS, key.id, key, expires=key.expires and key.expires + _KEPT_AFTER_EXPIRY)


def _validate(key: ApiKey) -> None:
    problem = None
    if not key.user.strip() or key.agent == "":
        problem = "A key's user and agent cannot be empty"
    elif any(len(text) > 200 or not text.isprintable() for text in (key.name, key.user)):
        problem = "A key's name and user are at most 200 printable characters"
    elif bad := [scope for scope in key.scopes or () if not _SCOPE.fullmatch(scope)]:
        problem = f"{bad[0]!r} is not a scope: use ASCII without spaces, quotes or backslashes"
    elif key.expires is not None and not key.created < key.expires < key.created + _LONGEST:
        problem = "A key must expire in the future, and within 100 years"
    if problem:
        raise ConfigError("key_invalid", problem)


def _unknown(id: str) -> ConfigError:
    # Someone may paste a whole key where its id belongs, and errors get logged.
    shown = id[: len(PREFIX) + 12]
    remedy = "Run `lockgate key list`."
    return ConfigError("key_unknown", f"No key has the id {shown!r}", remedy=remedy)
