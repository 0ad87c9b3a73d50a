"""The SDK's requests, sent through the guarded client."""

import json
from urllib.parse import parse_qsl

import httpx2
from mcp.client.oauth import OAuthUnavailableError

from lockgate.model.server import Target
from lockgate.net.client import Client, Net
from lockgate.net.urls import origin
from lockgate.protocol.errors import LockgateError


class GuardedTransport(httpx2.AsyncBaseTransport):
    """The SDK closes its client after each request, and so no socket is kept here either."""

    def __init__(self, net: Net, target: Target, pins: tuple[str, ...]) -> None:
        def client(url: str, pins: tuple[str, ...] = ()) -> Client:
            return net.client(
                url,
                ca_file=target.ca_file,
                allow_http=target.entry.allow_http,
                written=target.declared.may_be_private,
                pins=pins,
                certificate=target.certificate if url == target.url else None,
            )

        self.limits = net.limits
        self.tried: list[str] = []  # The documents asked for, to be listed when none is found.
        self._server = client(target.url, pins)
        self._origin = origin(target.url)
        # An issuer that the user configured is a separate trust anchor.
        self._issuer = target.oauth.issuer
        self._provider = client(self._issuer) if self._issuer else self._server

    def client(self) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(transport=self, trust_env=False)

    async def check(self, url: str) -> None:
        """Guard a URL that the browser, and not we, will ask for."""
        try:
            await self._client_for(url).check(url)
        finally:
            await self.aclose()

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        url = str(request.url)
        if request.method == "GET":
            self.tried.append(url.partition("?")[0])
        headers = {name: value for name, value in request.headers.items() if name != "user-agent"}
        try:
            reply = await self._client_for(url).fetch(
                request.method,
                url,
                headers,
                await request.aread(),
                max_bytes=self.limits.manifest_bytes,
                seconds=request.extensions["timeout"]["read"],
            )
        except LockgateError as error:
            if request.method == "GET" and error.code in ("redirect_refused", "message_too_large"):
                return httpx2.Response(404)  # A login page or a web site: try the next place.
            raise OAuthUnavailableError(error.message, reason=error.code) from error
        body = reply.body
        # GitHub answers so, whatever was asked for.
        if reply.headers.get("content-type", "").startswith("application/x-www-form-urlencoded"):
            body = json.dumps(dict(parse_qsl(body.decode(errors="replace")))).encode()
        kept = [
            (name.encode(), reply.headers[name].encode("latin-1"))
            for name in ("www-authenticate", "retry-after")
            if name in reply.headers
        ]
        return httpx2.Response(reply.status, headers=kept, content=body)

    async def aclose(self) -> None:
        self._server.close()
        self._provider.close()

    def _client_for(self, url: str) -> Client:
        at_issuer = self._issuer and origin(url) == origin(self._issuer) != self._origin
        return self._provider if at_issuer else self._server
