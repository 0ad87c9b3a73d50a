"""Signing in to servers.

- A token belongs to one server and one owner: "" for shared credentials, else a user.
- A sign-in is `begin`, a person in a browser, then `finish`. All that lies between them is in the
  store, so any process can finish it, but only for the browser that began it.
- The protocol is the SDK's, behind `sdk.Adapter`. Importing that takes seconds, so it is delayed
  until a token must be requested or renewed.
"""

import asyncio
import contextlib
import importlib
import json
import time
from collections.abc import Callable
from typing import TYPE_CHECKING
from urllib.parse import parse_qs

import msgspec
from msgspec import Struct

from lockgate.auth import subjects
from lockgate.auth.credentials import Credentials
from lockgate.auth.keys import Log
from lockgate.auth.logins import errors, records
from lockgate.auth.logins.bearer import Bearer, uses_tokens
from lockgate.auth.logins.records import ATTEMPTS, LOGINS, TOKENS, WANTED, Attempt, slot_of
from lockgate.auth.logins.token_cache import TokenCache
from lockgate.config.limits import Limits
from lockgate.model.record import Record
from lockgate.model.server import Declared, Target
from lockgate.net.client import Net
from lockgate.policy.masking import MASK
from lockgate.policy.scopes import needed
from lockgate.protocol.errors import ConfigError, LockgateError
from lockgate.store import Store, Tx

if TYPE_CHECKING:
    from lockgate.auth.logins.sdk import Adapter

__all__ = ["LOGINS", "Logins", "Ticket", "owner_of", "uses_tokens"]

_TICKET = b"sign-in link 1"


class Ticket(Struct, frozen=True):
    """What a sign-in link says. It is no credential: whoever opens it must prove to be `user`."""

    server: str  # Declared.key
    owner: str
    user: str
    expires: float


def owner_of(target: Target, user: str) -> str:
    return user if target.entry.per_user else ""


class Logins:
    def __init__(self, store: Store, net: Net, audit: Log, limits: Limits) -> None:
        self.store = store
        self.limits = limits
        # The host replaces these three.
        self.on_secrets: Callable[[], None] = lambda: None
        self.scopes_of: Callable[[Target], tuple[str, ...]] = lambda it: needed(it.entry, None)
        self.pins_of: Callable[[Target], tuple[str, ...]] = lambda _: ()
        self._net = net
        self._audit = audit
        self._cache = TokenCache(store, lambda: self.on_secrets())

    @property
    def secrets(self) -> set[str]:
        """The tokens in use, but for personal ones. `on_secrets` is called when they change."""
        return self._cache.secrets

    def credentials(
        self, target: Callable[[], Target], owner: str, mask: str = MASK
    ) -> Credentials:
        """`target` is asked on every request, so a replaced header needs no new connection."""
        return Bearer(
            target,
            owner,
            self.store,
            self._cache,
            lambda current: self._adapter(current, owner),
            self.limits.refresh_early_seconds,
            mask,
        )

    async def signed_in(self, target: Target, owner: str) -> bool:
        """Whether there are tokens that work or can be renewed, as far as the store knows."""
        return await self.signed_in_at(target, owner) is not None

    async def signed_in_at(self, target: Target, owner: str) -> float | None:
        """When those tokens were issued."""
        slot = slot_of(self.store, target, owner)
        stored = records.Stored.read(await self.store.get(TOKENS, slot))
        refused = stored.failure and stored.failure.kind == "authorization_required"
        tokens = None if refused else stored.tokens
        good = tokens and (tokens.refresh_token or time.time() < tokens.expiry)
        return tokens.issued_at if tokens and good else None

    async def issuer(self, target: Target, *, published: bool = False) -> str:
        """The provider that the server names. Unless `published`, a bare 401 names its origin."""
        return await (await self._adapter(target, "")).issuer(published=published)

    async def link(self, target: Target, owner: str, user: str, public_url: str) -> str:
        """Where `user`, and nobody else, can sign in."""
        expires = time.time() + self.limits.answer_seconds
        ticket = json.dumps([target.declared.key, owner, user, expires]).encode()
        return f"{public_url.rstrip('/')}/oauth/start/{self.store.seal(ticket, _TICKET)}"

    def ticket(self, sealed: str) -> Ticket | None:
        """What the last part of a link says, unless it is forged or has expired."""
        data = self.store.unseal(sealed, _TICKET)
        ticket = Ticket(*json.loads(data)) if data else None
        return ticket if ticket and time.time() < ticket.expires else None

    async def begin(
        self,
        target: Target,
        owner: str,
        *,
        user: str,
        browser: str,
        redirect_uri: str,
        client_metadata_url: str | None = None,
        back: str = "",
    ) -> str:
        """The provider's URL, for the browser that holds the secret `browser`."""
        if not uses_tokens(target) or target.entry.auth == "client_credentials":
            problem = f"{target.declared.name} is not a server that a person signs in to"
            remedy = 'That takes a `url`, and `auth = "oauth"` or no Authorization header.'
            if target.entry.exchanges_tokens:
                remedy = f"It takes a token of your company's provider, in {subjects.VARIABLE}."
            raise ConfigError("login_not_needed", problem, stage="login", remedy=remedy)
        slot = slot_of(self.store, target, owner)
        wanted = await self.store.get(WANTED, slot) or records.Wanted()
        adapter = await self._adapter(target, owner, client_metadata_url=client_metadata_url)
        url, state = await adapter.begin(redirect_uri, browser, wanted)
        key, began_in = target.declared.key, records.digest(browser)
        attempt = Attempt(key, slot, owner, user, began_in, client_metadata_url, back)
        expires = time.time() + self.limits.answer_seconds
        await self.store.put(ATTEMPTS, records.digest(state), attempt, expires=expires)
        return url

    async def attempt(self, callback_url: str) -> Attempt | None:
        """The sign-in that a callback belongs to, unless it is unknown or has expired."""
        state = parse_qs(callback_url.partition("?")[2].partition("#")[0]).get("state", [""])[0]
        return await self.store.get(ATTEMPTS, records.digest(state))

    async def finish(self, target: Target, callback_url: str, *, browser: str) -> None:
        attempt = await self.attempt(callback_url)
        if not attempt or attempt.slot != slot_of(self.store, target, attempt.owner):
            raise errors.failure(target, "login_expired", "This sign-in is unknown or has expired")
        owner, document = attempt.owner, attempt.client_metadata_url
        adapter = await self._adapter(target, owner, client_metadata_url=document)
        try:
            first = await adapter.finish(callback_url, browser)
        except LockgateError as error:
            if error.code == "scope_not_granted":  # Later sign-ins must not fail because of it.
                await self.store.delete(WANTED, attempt.slot)
            await self._record(target.declared, owner, attempt.user, "failed", error.code)
            raise
        if first:
            await self.store.delete(WANTED, attempt.slot)
            await self._cache.reload(attempt.slot)
            await self.store.publish(LOGINS, {"server": target.declared.key, "owner": owner})
            await self._record(target.declared, owner, attempt.user, "signed_in")

    async def logout(
        self, target: Target, owner: str, *, user: str, key: str | None = None
    ) -> bool | None:
        """Forget the tokens and the registration. Returns whether the provider revoked the tokens
        too, or None if there were none. `key` is one that `entries_signed_in` gave."""
        revoked, key = None, key or target.declared.key
        slot = slot_of(self.store, target, owner, key)
        if await self._cache.reload(slot):
            revoked = await (await self._adapter(target, owner, slot=slot)).revoke()
        await self._delete(records.slots_of(key, owner))
        if revoked is not None:
            await self.store.publish(LOGINS, {"server": key, "owner": owner})
            await self._record(target.declared, owner, user, "signed_out")
        return revoked

    async def revoke_all(self, target: Target, *, user: str) -> bool:
        """Sign every owner out. Returns whether the provider revoked all the tokens."""
        revoked = []
        for slot in await self.store.items(TOKENS, records.slots_of(target.declared.key)):
            if await self._cache.reload(slot):
                revoked.append(await (await self._adapter(target, "", slot=slot)).revoke())
        await self.forget(target.declared)
        if revoked:
            await self._record(target.declared, "", user, "signed_out")
        return all(revoked)

    async def sign_ins(self, user: str, targets: list[Target]) -> dict[str, Target | None]:
        """A user's slots that hold tokens, under any config, each with its server if known."""
        by_ending = {slot_of(self.store, it, user).partition("/")[2]: it for it in targets}
        stored = await self.store.report(lambda tx: tx.items(TOKENS))
        return {
            slot: by_ending.get(slot.partition("/")[2])
            for slot, text in stored.items()
            if slot.split("/")[1] == records.digest(user) and records.Stored.read(text).tokens
        }

    async def revoke_user(
        self, user: str, targets: list[Target], *, by: str
    ) -> list[tuple[Target | None, bool]]:
        """Delete all of a user's tokens. Returns for each server whether they were revoked too."""

        async def end(slot: str, target: Target | None) -> tuple[Target | None, bool]:
            revoked, key = False, slot.partition("/")[0]
            if target:
                with contextlib.suppress(LockgateError):
                    revoked = await (await self._adapter(target, user, slot=slot)).revoke()
                await self._record(target.declared, user, by, "signed_out")
            await self._delete(records.slots_of(key, user))
            await self.store.publish(LOGINS, {"server": key, "owner": user})
            return target, revoked

        found = await self.sign_ins(user, targets)
        return await asyncio.gather(*(end(slot, target) for slot, target in found.items()))

    async def entries_signed_in(self, target: Target, owner: str) -> set[str]:
        """The keys of the entries, in any config, under which `owner` has tokens for this URL."""
        ending = slot_of(self.store, target, owner).removeprefix(target.declared.key)
        return {
            slot.removesuffix(ending)
            for slot, text in (await self.store.items(TOKENS)).items()
            if slot.endswith(ending) and records.Stored.read(text).tokens
        }

    async def forget(self, declared: Declared, owner: str | None = None) -> None:
        """Delete what is stored for one owner, or for all, and tell no provider."""
        await self._delete(records.slots_of(declared.key, owner))

    async def _delete(self, slots: str) -> None:
        def delete(tx: Tx) -> None:
            for table in records.BY_SLOT:
                tx.clear(table, slots)

        await self.store.write(delete)

    async def close(self) -> None:
        await self._cache.close()

    async def _adapter(
        self,
        target: Target,
        owner: str,
        client_metadata_url: str | None = None,
        slot: str | None = None,
    ) -> "Adapter":
        # In a thread, so that other servers' calls go on meanwhile.
        await asyncio.to_thread(importlib.import_module, "lockgate.auth.logins.sdk")
        from lockgate.auth.logins.sdk import Adapter, GuardedTransport

        if target.oauth.client_metadata_url is None:
            oauth = msgspec.structs.replace(target.oauth, client_metadata_url=client_metadata_url)
            target = msgspec.structs.replace(target, oauth=oauth)
        transport = GuardedTransport(self._net, target, self.pins_of(target))
        slot = slot or slot_of(self.store, target, owner)
        return Adapter(target, slot, self.scopes_of(target), self.store, transport)

    async def _record(
        self, declared: Declared, owner: str, user: str, outcome: str, code: str | None = None
    ) -> None:
        record = Record(kind="login", caller=user, server=declared.name, outcome=outcome, code=code)
        record.detail = {"shared": not owner}
        await self._audit.commit(record)
