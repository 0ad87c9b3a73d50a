"""One sign-in: a token for each server, in exchange for the user's own.

1. A user's own token goes to the company's provider, and nowhere else.
2. Without a token for this very user, nothing is sent to the server.
3. Only the operator's entries may exchange. Anyone else's could ask for another server's audience.
4. Tokens stay in the memory of the process that got them, and one exchange serves all who wait.
"""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from typing import Any

from lockgate.auth import grants, subjects
from lockgate.auth.credentials import OwnTokens, rejected
from lockgate.auth.subjects import ASSERTIONS, AccessTokens, Assertion
from lockgate.auth.token_endpoint import GrantRefused, OAuthClient
from lockgate.auth.tokens import resolve_identity
from lockgate.auth.tokens_issuer import CachedDocument
from lockgate.config.files import Config
from lockgate.model.caller import LOCAL_USER
from lockgate.model.server import Target
from lockgate.net.client import Net
from lockgate.protocol.errors import LockgateError, NeedsLogin, ServerError
from lockgate.protocol.text import one_line
from lockgate.protocol.wire import Json
from lockgate.store import Store, Tx

_EARLY_SECONDS = 30
_PAUSE_SECONDS = 2


@dataclass(frozen=True)
class _Issued:
    token: str = field(repr=False)
    renew_at: float
    by: OAuthClient
    terms: object  # What it was asked for with. After a change, it is not used.


@dataclass(eq=False)
class Exchanges:
    store: Store
    net: Net
    config: Callable[[], Config]
    scopes_of: Callable[[Target], tuple[str, ...]]
    blocked: Callable[[str], bool]
    spawn: Callable[[Coroutine[Any, Any, _Issued]], asyncio.Task[_Issued]]

    def __post_init__(self) -> None:
        self.access_tokens = AccessTokens()
        self._issued: dict[str, dict[str, _Issued]] = {}  # By user and server key.
        self._under_way: dict[tuple[str, str], asyncio.Task[_Issued]] = {}
        self._metadata: dict[OAuthClient, CachedDocument[Json]] = {}

    def credentials(self, target: Callable[[], Target], user: str, mask: str) -> "Exchanged":
        return Exchanged(self, target, user, mask)

    async def token(self, target: Target, user: str, *, spent: str = "") -> str:
        """`spent` is one that the server has refused."""
        place = user, target.declared.key
        held = self._issued.get(user, {}).get(place[1])
        fresh = held and time.time() < held.renew_at and held.terms == self._terms(target)
        if held and fresh and held.token != spent:
            return held.token
        if place not in self._under_way:
            self._under_way[place] = self.spawn(self._obtain(target, user))
            self._under_way[place].add_done_callback(lambda _: self._under_way.pop(place))
        issued = await asyncio.shield(self._under_way[place])
        return (
            issued.token if issued.terms == self._terms(target) else await self.token(target, user)
        )

    async def revoke(self, user: str) -> None:
        """Forget what this process holds for a user, and have it revoked where that is offered."""
        self.access_tokens.forget(user)
        held = self._issued.pop(user, {}).values()
        await asyncio.gather(*(self._revoke(it.by, it.token) for it in held))

    async def revoke_assertion(self, assertion: Assertion) -> bool:
        with contextlib.suppress(LockgateError):
            provider = await self._provider()
            if provider and provider.issuer == assertion.issuer and assertion.refresh_token:
                return await self._revoke(provider, assertion.refresh_token)
        return False

    def _terms(self, target: Target) -> object:
        return target.url, target.entry.auth, target.oauth, self.config().settings.identity

    async def _obtain(self, target: Target, user: str) -> _Issued:
        terms = self._terms(target)
        try:
            client, token, seconds = await self._exchange(target, user)
        except GrantRefused as error:
            raise _failed(target, f"The token exchange was refused ({error})") from None
        except ValueError as error:
            raise _failed(target, f"The token exchange's answer is unusable: {error}") from None
        except ServerError as error:  # The request to the MCP server was never sent.
            error.stage, error.may_have_run, error.interrupted = "login", False, False
            raise
        if self.blocked(user):
            await self._revoke(client, token)
            raise _failed(target, "The user is blocked")
        issued = _Issued(
            token, time.time() + seconds - min(_EARLY_SECONDS, seconds / 2), client, terms
        )
        self._issued.setdefault(user, {})[target.declared.key] = issued
        return issued

    async def _exchange(self, target: Target, user: str) -> tuple[OAuthClient, str, float]:
        auth, oauth = target.entry.auth, target.oauth
        if not target.declared.own:
            raise _failed(target, f'auth = "{auth}" works only in your own lockgate.toml')
        if (client := await self._provider()) is None:
            raise _failed(target, f'auth = "{auth}" needs `client_id` under [identity]')
        subject, kind = await self._subject(target, user, client)
        form = grants.at_provider(target, subject, kind, self.scopes_of(target))
        answer = await self._grant(client, form)
        if auth == "id_jag":
            issuer, http = oauth.issuer or "", target.entry.allow_http
            client = OAuthClient(
                issuer, oauth.client_id or "", oauth.client_secret, target.ca_file, http
            )
            answer = await self._grant(client, grants.with_id_jag(answer))
        return client, *grants.bearer_token(answer, subject)

    async def _subject(self, target: Target, user: str, provider: OAuthClient) -> tuple[str, str]:
        """The user's own token, and its type. Only an ID token can buy an ID-JAG."""
        id_only = target.entry.auth == "id_jag"
        if user == LOCAL_USER:
            if token := os.environ.get(subjects.VARIABLE, "").strip():
                return token, grants.ID_TOKEN if id_only else grants.ACCESS_TOKEN
            kind = "an ID token" if id_only else "an access token"
            remedy = f"Set {subjects.VARIABLE} to {kind} of yours, or use the console as yourself."
        elif not id_only and (access_token := self.access_tokens.get(user)):
            return access_token, grants.ACCESS_TOKEN
        elif assertion := await self._assertion(user, provider):
            return assertion.id_token, grants.ID_TOKEN
        else:
            base = (self.config().settings.gateway.public_url or "").rstrip("/")
            remedy = f"Ask the user to sign in at {base}/console/sso and call again."
        problem = "This server needs a company sign-in"
        raise NeedsLogin("needs_login", problem, stage="login", remedy=remedy).never_ran()

    async def _assertion(self, user: str, provider: OAuthClient) -> Assertion | None:
        import jwt

        # One at a time over all replicas, since a refresh token may work only once.
        async with self.store.lock(f"assertion {user}"):
            old = await self.store.get(ASSERTIONS, user)
            if old is None or old.issuer != provider.issuer:
                return None
            if time.time() < old.expires - _EARLY_SECONDS or not old.refresh_token:
                return old
            form = {"grant_type": "refresh_token", "refresh_token": old.refresh_token}
            try:
                granted = await self._grant(provider, form)
                # It came straight from the provider, which is also the only one to read it.
                claims = jwt.decode(
                    granted.get("id_token", ""), options={"verify_signature": False}
                )
                new = subjects.assertion_of(
                    old.issuer, granted, float(claims["exp"]), old.refresh_token
                )
            except (GrantRefused, jwt.PyJWTError, KeyError, TypeError):
                return None

            def save(tx: Tx) -> None:
                if tx.get(ASSERTIONS, user) == old:  # Unless a block or a new sign-in came first.
                    subjects.keep(tx, user, new)

            await self.store.write(save)
            return new

    async def _provider(self) -> OAuthClient | None:
        it = await resolve_identity(self.config(), self.store)
        if it is None or not it.client_id:
            return None
        return OAuthClient(it.issuer, it.client_id, it.client_secret, it.ca_file)

    async def _grant(self, client: OAuthClient, form: dict[str, str]) -> Json:
        return await client.grant(self.net, await self._metadata_of(client), form)

    async def _revoke(self, client: OAuthClient, token: str) -> bool:
        with contextlib.suppress(LockgateError):
            return await client.revoke(self.net, await self._metadata_of(client), token)
        return False

    async def _metadata_of(self, client: OAuthClient) -> Json:
        limits = self.net.limits
        if client not in self._metadata:
            self._metadata[client] = CachedDocument(
                lambda: client.metadata(self.net),
                pause=_PAUSE_SECONDS,
                stale=limits.metadata_cache_seconds,
            )
        return await self._metadata[client].get(limits.manifest_cache_max_seconds)


class Exchanged(OwnTokens):
    """One user's credentials for one server."""

    def __init__(
        self, exchanges: Exchanges, target: Callable[[], Target], user: str, mask: str
    ) -> None:
        super().__init__(mask)
        self._exchanges, self._target, self._user = exchanges, target, user

    async def headers(self) -> Mapping[str, str]:
        target = self._target()
        token = await self._exchanges.token(target, self._user)
        self.using(token)
        return {**target.headers, "Authorization": f"Bearer {token}"}

    async def challenged(self, status: int, www_authenticate: str, sent: Mapping[str, str]) -> None:
        if status != 401:
            raise rejected(status)
        spent = sent["Authorization"].removeprefix("Bearer ")
        await self._exchanges.token(self._target(), self._user, spent=spent)

    async def refused(self, status: int, www_authenticate: str) -> ServerError:
        if status != 401:
            return rejected(status)
        return _failed(self._target(), "The server refuses a token that was just issued for it")


def _failed(target: Target, problem: str) -> ServerError:
    remedy = "Check the entry's `oauth`, and what the provider lets this client and user exchange."
    return ServerError(
        "exchange_failed", one_line(problem), stage="login", endpoint=target.endpoint, remedy=remedy
    ).never_ran()
