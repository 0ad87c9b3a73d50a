"""Who is calling the HTTP endpoint, and as which agent.

- A credential is an API key or a token of the identity provider. It ends here: a Caller has none.
- A provider's caller gets only the agents that name one of their groups.
- An agent that a caller may not use is refused in the same way whether it exists or not.
- A token's audience is compared with the configured URL, never with the request's Host header.
"""

import asyncio
import functools
import logging
import re
from collections.abc import Iterable
from urllib.parse import quote, urlsplit

from msgspec.structs import replace

from lockgate.auth import entra, keys, tokens
from lockgate.config.files import Config
from lockgate.config.schema import Identity
from lockgate.config.variables import Expander
from lockgate.gateway import origins
from lockgate.gateway.common import refusal
from lockgate.host.inventory.inventory import Inventory
from lockgate.host.runtime import Runtime
from lockgate.host.users import blocked_error
from lockgate.model.caller import Caller
from lockgate.protocol.errors import LockgateError, RpcError
from lockgate.protocol.wire import Json
from lockgate.store import RESYNC, SECRETS

log = logging.getLogger(__name__)

_WELL_KNOWN = "/.well-known/oauth-protected-resource"
_AGENT = r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}"
_UNQUOTABLE = re.compile(r"[^ !#-\[\]-~]")
_RUN = re.compile(r"[!-~]{1,128}")

_Holder = tuple[Caller, list[str] | None]  # A caller, and the agents they may use. None: any.


class Identifier:
    def __init__(self, runtime: Runtime, inventory: Inventory, *, no_auth: bool) -> None:
        self._runtime, self._inventory = runtime, inventory
        self._no_auth = no_auth
        self.keys = keys.ApiKeys(runtime.store, runtime.audit)
        self._provider: tokens.IdentityProvider | None = None
        self._secrets_version = 0
        self._resolved: tuple[Config | None, int] = (None, 0)  # What self._provider was made from.
        self._resolving = asyncio.Lock()
        callbacks = dict.fromkeys((SECRETS.kind, RESYNC), self._secrets_changed)
        self._unsubscribe = runtime.store.subscribe_all(callbacks)

    def close(self) -> None:
        self.keys.close()
        self._unsubscribe()
        if self._provider:
            self._provider.close()

    async def identify(
        self, headers: dict[str, str], agent: str | None, peer: str | None = None
    ) -> Caller:
        """A refusal is recorded if `peer`, the socket's address, is given."""
        caller, granted = await self.authenticate(headers, agent, peer)
        if granted is None:
            return caller if agent is None else replace(caller, agent=self._existing(agent))
        if agent is None and len(granted) > 1:
            return replace(caller, agent=granted[0], agents=tuple(granted))
        if agent in granted or (agent is None and granted):
            return replace(caller, agent=agent or granted[0])
        problem = f"These credentials are not granted {'this' if agent else 'any'} agent"
        known = agent if agent in self._inventory.agents else None
        self._note_refusal(headers, peer, "agent_forbidden", problem, caller.user, known)
        raise refusal(403, "agent_forbidden", problem)

    async def authenticate(
        self, headers: dict[str, str], agent: str | None = None, peer: str | None = None
    ) -> _Holder:
        """Whose credential this is, and the agents that it is granted. Raises RpcError."""
        try:
            scheme, _, bearer = headers.get("authorization", "").partition(" ")
            bearer = bearer.strip() if scheme.lower() == "bearer" else ""
            if (credential := bearer or headers.get("x-api-key", "")).startswith(keys.PREFIX):
                key = await self.keys.verify(credential, even_blocked=True)
                holder = self._by_key(key, headers.get("lockgate-run"))
            else:
                holder = await self._without_key(credential, bearer, agent)
        except tokens.InvalidToken as error:
            self._note_refusal(headers, peer, error.code, str(error))
            if isinstance(error, tokens.GroupsOmitted):  # Another sign-in would not help.
                raise refusal(403, error.code, str(error)) from None
            raise self._unauthorized(agent, str(error)) from None
        except LockgateError as error:
            log.warning("A caller could not be identified: %s", error)
            problem = "Credentials cannot be checked just now"
            raise refusal(503, error.code, problem, **{"Retry-After": "5"}) from None
        if (user := holder[0].user) in self._runtime.users.blocked:
            self._note_refusal(headers, peer, "user_blocked", "The user is blocked", user)
            raise blocked_error()
        return holder

    def scope_challenge(self, scopes: Iterable[str], agent: str | None) -> dict[str, str]:
        return self._challenge(agent, scopes, error="insufficient_scope")

    def metadata(self, path: str) -> Json | None:
        """RFC 9728. Any agent's name has a document, so that none reveals which exist."""
        identity, base = self._identity(), self._base()
        prefix = re.escape(urlsplit(base).path)
        endpoint = rf"(?:{prefix})?/mcp(?:/({_AGENT}))?"
        found = re.fullmatch(rf"{re.escape(_WELL_KNOWN)}(?:{endpoint})?", path)
        if not (identity and base and found):
            return None
        try:
            issuer = Expander(str(self._runtime.config.main_file.parent))(identity.issuer)
        except LockgateError as error:
            log.warning("The identity provider's issuer cannot be read: %s", error)
            return None
        document = {
            "resource": base + _path(found[1]),
            "resource_name": "Lockgate",
            "authorization_servers": [issuer],
            "bearer_methods_supported": ["header"],
        }
        scopes = entra.qualified(identity.scopes, replace(identity, issuer=issuer))
        return document | ({"scopes_supported": scopes} if scopes else {})

    async def _without_key(self, credential: str, bearer: str, agent: str | None) -> _Holder:
        if self._no_auth:
            return Caller(), None
        if bearer and (provider := await self.provider()):
            return await self._by_token(provider, bearer, agent)
        if credential:
            raise tokens.InvalidToken("That is not an API key of this gateway")
        raise self._unauthorized(agent, "")  # No failure: this is how a client finds the provider.

    def _by_key(self, key: keys.ApiKey | None, run: str | None) -> _Holder:
        if key is None:
            raise tokens.InvalidToken("The API key is unknown, expired or revoked")
        # A new run starts without flow labels, so naming one needs its own permission.
        run = run if key.sets_run else None
        if run is not None and not _RUN.fullmatch(run):
            problem = "Lockgate-Run must be 1 to 128 ASCII characters without spaces"
            raise refusal(400, "run_invalid", problem)
        self._runtime.users.note(key.user)
        caller = _caller(key.user, key.holder, key.scopes, run)
        if key.agent is None:
            return caller, None
        return caller, [key.agent] if key.agent in self._inventory.agents else []

    async def _by_token(
        self, provider: tokens.IdentityProvider, token: str, agent: str | None
    ) -> _Holder:
        identity, base = provider.identity, self._base()
        if identity.audience:
            audiences = [identity.audience]
        else:
            audiences = [base + _path(None), base + _path(agent)] if base else []
        claims = await provider.verify(token, audiences)
        user, groups = tokens.user_of(claims, identity), tokens.groups_of(claims, identity)
        mine = [
            name for name, it in self._inventory.agents.items() if not groups.isdisjoint(it.groups)
        ]
        self._runtime.users.note(user, groups, claims)
        if self._inventory.exchanges and user not in self._runtime.users.blocked:
            self._runtime.exchanges.access_tokens.offer(user, token, claims["exp"])
        return Caller(user=user, scopes=tokens.scopes_of(claims), groups=groups), mine

    def _note_refusal(
        self,
        headers: dict[str, str],
        peer: str | None,
        code: str,
        reason: str,
        user: str = "",
        agent: str | None = None,
    ) -> None:
        if peer is not None:
            settings = self._runtime.config.settings.gateway
            address = origins.client_address(peer, headers.get("x-forwarded-for", ""), settings)
            self._runtime.sign_ins.failed(code, reason, address=address, user=user, agent=agent)

    async def provider(self) -> tokens.IdentityProvider | None:
        if self._outdated():
            async with self._resolving:
                if self._outdated():
                    await self._resolve()
        return self._provider

    def _outdated(self) -> bool:
        config, secrets_version = self._resolved
        return config is not self._runtime.config or secrets_version != self._secrets_version

    async def _resolve(self) -> None:
        config, secrets_version, old = self._runtime.config, self._secrets_version, self._provider
        identity = await tokens.resolve_identity(config, self._runtime.store)
        if identity != (old and old.identity):
            net = self._runtime.net
            self._provider = (
                tokens.IdentityProvider(identity, net, config.limits) if identity else None
            )
            if old:
                old.close()
        self._resolved = (config, secrets_version)

    def _secrets_changed(self, _event: Json) -> None:
        self._secrets_version += 1

    def _existing(self, agent: str | None) -> str | None:
        if agent is not None and agent not in self._inventory.agents:
            raise refusal(404, "agent_unknown", "There is no such agent")
        return agent

    def _identity(self) -> Identity | None:
        return None if self._no_auth else self._runtime.config.settings.identity

    def _base(self) -> str:
        return (self._runtime.public_url or "").rstrip("/")

    def _unauthorized(self, agent: str | None, reason: str) -> RpcError:
        identity = self._identity()
        # RFC 6750, section 3.1: a request without credentials is told of no error.
        details = {"error": "invalid_token", "error_description": reason} if reason else {}
        headers = self._challenge(agent, identity.scopes if identity else (), **details)
        wanted = "an access token or an API key" if identity else "an API key"
        problem = reason or f"Send {wanted} as `Authorization: Bearer ...`"
        return refusal(401, "unauthenticated", problem, **headers)

    def _challenge(self, agent: str | None, scopes: Iterable[str], **fields: str) -> dict[str, str]:
        fields = {"realm": "lockgate", **fields}
        if identity := self._provider.identity if self._provider else self._identity():
            scopes = entra.qualified(scopes, identity)
        if scope := " ".join(scopes):
            fields["scope"] = scope
        if self._identity() and (base := self._base()):
            # Below the public URL, which is all that a proxy with a path prefix sends to us.
            fields["resource_metadata"] = base + _WELL_KNOWN + _path(agent)
        quoted = (f'{name}="{_UNQUOTABLE.sub("?", value)}"' for name, value in fields.items())
        return {"WWW-Authenticate": "Bearer " + ", ".join(quoted)}


@functools.lru_cache(8192)  # A key's calls share one, and so what is derived from it.
def _caller(user: str, holder: str, scopes: tuple[str, ...] | None, run: str | None) -> Caller:
    held = None if scopes is None else frozenset(scopes)
    return Caller(user=user, scopes=held, run=run, key=holder)


def _path(agent: str | None) -> str:
    return "/mcp" if agent is None else "/mcp/" + quote(agent, safe="", errors="replace")
