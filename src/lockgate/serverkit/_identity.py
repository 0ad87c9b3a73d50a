"""Who calls, on the word of a Lockgate gateway."""

import logging
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jwt
from mcp import MCPError
from mcp.server.context import CallNext, HandlerResult, ServerRequestContext

from lockgate.auth.tokens import IdentityProvider, InvalidToken
from lockgate.config.limits import Limits
from lockgate.config.schema import Identity, Rules
from lockgate.net.client import Net
from lockgate.net.urls import check_url
from lockgate.policy.uris import is_page
from lockgate.protocol.errors import INVALID_REQUEST, LockgateError
from lockgate.protocol.identity import IDENTITY_HEADER, IDENTITY_KEY, IDENTITY_TYPE, JWKS_PATH
from lockgate.protocol.wire import as_object

log = logging.getLogger("lockgate.serverkit")

# What a gateway sends for all its users, or for a review. Any other request needs a caller.
_OPEN = frozenset(
    {"initialize", "server/discover", "ping", "logging/setLevel"}
    | {"tools/list", "prompts/list", "resources/list", "resources/templates/list"}
    | {"subscriptions/listen", "resources/subscribe", "resources/unsubscribe"}
)


@dataclass(frozen=True)
class Caller:
    user: str
    groups: frozenset[str]
    agent: str | None
    run: str


_caller: ContextVar[Caller | None] = ContextVar("lockgate_caller", default=None)


def get_caller() -> Caller | None:
    """The caller of the request that is being handled, if `GatewayIdentity` verified one."""
    return _caller.get()


class GatewayIdentity:
    """Refuses every call, prompt and read that lacks the gateway's token for this server.

    Pass it first in `MCPServer(middleware=[...])`. `gateway` is the gateway's `public_url`.
    `audience` is the `url` in this server's entry there, or "stdio:NAME" for a local server.
    """

    def __init__(
        self,
        gateway: str,
        audience: str,
        *,
        jwks_url: str | None = None,
        ca_file: str | None = None,
    ) -> None:
        if not audience:
            raise ValueError("An audience is required: this server's URL, or stdio:NAME")
        gateway = gateway.rstrip("/")
        jwks_url = jwks_url or gateway + JWKS_PATH
        try:
            check_url(jwks_url, Rules(), allow_http=False)
        except LockgateError as error:
            raise ValueError(error.message) from None
        self._audience = audience
        self._net = Net(Rules(), Limits())
        identity = Identity(issuer=gateway, jwks_url=jwks_url, ca_file=ca_file)
        self._keys = IdentityProvider(identity, self._net, Limits())

    async def __call__(
        self, ctx: ServerRequestContext[Any, Any], call_next: CallNext
    ) -> HandlerResult:
        params = ctx.params or {}
        caller = None if _is_open(ctx.method, params) else await self._caller(ctx.request, params)
        reset = _caller.set(caller)
        try:
            return await call_next(ctx)
        finally:
            _caller.reset(reset)

    async def close(self) -> None:
        """Close the connections to the gateway."""
        await self._net.close()

    async def _caller(self, request: Any, params: Mapping[str, Any]) -> Caller:
        header = getattr(request, "headers", {}).get(IDENTITY_HEADER)
        token = header or as_object(params.get("_meta")).get(IDENTITY_KEY)
        try:
            if type(token) is not str:
                raise InvalidToken("It did not come from a gateway with forward_identity = true")
            claims = await self._keys.verify_jwt(token, [self._audience])
            if jwt.get_unverified_header(token).get("typ") != IDENTITY_TYPE:
                raise InvalidToken("The token is of another type")
        except InvalidToken as error:
            raise MCPError(INVALID_REQUEST, f"The caller is not verified. {error}") from None
        except LockgateError as error:
            log.warning("The gateway's keys could not be fetched: %s", error)
            raise MCPError(INVALID_REQUEST, "The caller cannot be verified just now") from None
        return Caller(
            claims["sub"], frozenset(claims["groups"]), claims.get("agent"), claims["run"]
        )


def _is_open(method: str, params: Mapping[str, Any]) -> bool:
    """An App's page is a definition too: a review reads it, and all users get the same."""
    page = method == "resources/read" and is_page(str(params.get("uri")))
    return page or method in _OPEN or method.startswith("notifications/")
