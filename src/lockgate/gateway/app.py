"""The gateway as an ASGI application. It needs no lifespan, and can be mounted under any prefix."""

import asyncio
import functools
import pkgutil
from collections.abc import Awaitable
from typing import Any

from lockgate.gateway import asgi, origins
from lockgate.gateway.common import problem_of, refusal
from lockgate.gateway.endpoint import METHODS, Endpoint
from lockgate.gateway.identify import Identifier
from lockgate.host.core import Core
from lockgate.protocol import messages
from lockgate.protocol.errors import RpcError, StoreUnavailable
from lockgate.protocol.identity import JWKS_PATH
from lockgate.protocol.wire import Trace

# A path's first segment -> what makes its ASGI application from the App, imported on first use.
ROUTES = {
    "api": "lockgate.api.app:Api",
    "console": "lockgate.console.app:Console",
    "metrics": "lockgate.gateway.metrics:Metrics",
    "oauth": "lockgate.gateway.signin:SignIn",
}

_PROBE_SECONDS = 0.5  # Or a database that hangs would fail every replica's probe.
_EXPOSED = "Mcp-Session-Id, WWW-Authenticate, Retry-After"


class App:
    def __init__(self, core: Core, *, no_auth: bool = False, trace: Trace | None = None) -> None:
        """`no_auth` opens the MCP endpoint, and nothing else, to whoever can reach it."""
        self.core = core
        self.no_auth = no_auth
        self.ready = True  # False from the moment that it is asked to stop.
        self.identifier = Identifier(core.runtime, core.servers, no_auth=no_auth)
        self.endpoint = Endpoint(core, self.identifier, trace)
        self._parts: dict[str, Any] = {}
        self._config = core.config
        self._host_allowed = functools.lru_cache(64)(self._is_allowed_host)
        core.rechecks.start()

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        if scope["type"] == "http":
            await self.answer(scope, receive, send)

    def answer(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> Awaitable[None]:
        path, headers = asgi.path_of(scope), asgi.headers_of(scope)
        first, _, rest = path[1:].partition("/")
        if path in ("/healthz", "/readyz"):  # Probes come under any name, and learn nothing.
            return self._probe(path, send)
        try:
            self._check_host(headers.get("host", ""))
            if first != "mcp":
                return self._other(first, path, scope, receive, send)
            cors = self._check_origin(headers, shared=True) if "origin" in headers else {}
        except RpcError as error:
            return _refuse(send, error)
        if (verb := scope["method"]) == "OPTIONS":
            return asgi.respond(send, 204, headers=cors | {"Allow": METHODS})
        agent, peer = rest.removesuffix("/") or None, (scope.get("client") or ("",))[0]
        return self.endpoint.serve(verb, headers, agent, receive, send, cors, peer)

    def _other(
        self, first: str, path: str, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send
    ) -> Awaitable[None]:
        if first == ".well-known" and (document := self.identifier.metadata(path)):
            anyone = {"Access-Control-Allow-Origin": "*", "Access-Control-Allow-Headers": "*"}
            return asgi.respond(send, 200, document, anyone)
        if path == JWKS_PATH:
            return self._key_set(send)
        if "origin" in (headers := asgi.headers_of(scope)):
            self._check_origin(headers, shared=False)
        if first not in ROUTES:
            raise refusal(404, "not_found", "There is nothing here. MCP is served at /mcp.")
        return self._forward(first, scope, receive, send)

    def part(self, name: str) -> Any:
        """The application of one of the ROUTES."""
        if name not in self._parts:
            self._parts[name] = pkgutil.resolve_name(ROUTES[name])(self)
        return self._parts[name]

    async def drain(self) -> None:
        self.ready = False
        await self.endpoint.drain()

    async def close(self) -> None:
        self.endpoint.close()
        self.identifier.close()
        while self._parts:
            if close := getattr(self._parts.popitem()[1], "close", None):
                await close()

    async def _key_set(self, send: asgi.Send) -> None:
        from lockgate.auth.forwarding import CACHE_SECONDS

        try:
            keys = await self.core.runtime.forwarder.key_set()
        except StoreUnavailable as error:
            return await _refuse(send, problem_of(error))
        return await asgi.respond(send, 200, keys, {"Cache-Control": f"max-age={CACHE_SECONDS}"})

    async def _probe(self, path: str, send: asgi.Send) -> None:
        status, state = 200, "ok"
        if path == "/readyz" and not self.ready:
            status, state = 503, "draining"
        elif path == "/readyz":
            status, state = await self._readiness()
        await asgi.respond(send, status, {"status": state}, {"Cache-Control": "no-store"})

    async def _readiness(self) -> tuple[int, str]:
        store, audit = self.core.store, self.core.audit
        try:
            await asyncio.wait_for(store.ping(), _PROBE_SECONDS)
            answers = True
        except TimeoutError:
            answers = store.reachable
        except StoreUnavailable:
            answers = False
        if answers and not audit.failing:
            return 200, "ok"
        try:
            audit.require_room()
        except StoreUnavailable:
            return 503, "unavailable"  # Every call is refused.
        # Every replica loses the database at once, and read-only calls still work.
        return 200, "degraded"

    def _check_host(self, host: str) -> None:
        if self._config is not self.core.runtime.config:
            self._config = self.core.config
            self._host_allowed.cache_clear()
        if not self._host_allowed(host):
            problem = "This Host is not allowed: see public_url and allowed_hosts under [gateway]"
            raise refusal(403, "host_forbidden", problem)

    def _is_allowed_host(self, host: str) -> bool:
        return origins.host_allowed(
            host, self._config.settings.gateway, self.core.runtime.public_url
        )

    def _check_origin(self, headers: dict[str, str], *, shared: bool) -> dict[str, str]:
        """The CORS headers for an allowed Origin. Only a `shared` route admits a foreign one."""
        origin = headers["origin"]
        if origins.is_own(origin, headers["host"], self.core.runtime.public_url):
            return {}
        if not (shared and origins.is_listed(origin, self._config.settings.gateway)):
            problem = "This Origin is not allowed: see allowed_origins under [gateway]"
            raise refusal(403, "origin_forbidden", problem)
        return {
            "Access-Control-Allow-Origin": origin,
            "Access-Control-Allow-Methods": METHODS,
            "Access-Control-Allow-Headers": headers.get("access-control-request-headers", ""),
            "Access-Control-Expose-Headers": _EXPOSED,
            "Vary": "Origin",
        }

    async def _forward(
        self, name: str, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send
    ) -> None:
        part = self.part(name)
        if proxies := self._config.settings.gateway.trusted_proxies:
            from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

            part = ProxyHeadersMiddleware(part, list(proxies))
        await part(scope, receive, send)


def _refuse(send: asgi.Send, error: RpcError) -> Awaitable[None]:
    return asgi.respond(send, error.status or 400, messages.error(None, error))
