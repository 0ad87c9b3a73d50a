"""A client's requests to an authorization server's token and revocation endpoints."""

import contextlib
from dataclasses import dataclass, field
from urllib.parse import urlencode

from lockgate.auth.tokens_issuer import basic, fetch_metadata, same_issuer, unavailable
from lockgate.net.client import Client, Net
from lockgate.protocol import wire
from lockgate.protocol.errors import LockgateError, RpcError
from lockgate.protocol.wire import Json, as_object

_SECRETS = ("subject_token", "assertion", "refresh_token", "client_secret")


class GrantRefused(Exception):
    """An error response (RFC 6749, section 5.2), in the server's words."""


@dataclass(frozen=True)
class OAuthClient:
    issuer: str
    client_id: str
    client_secret: str | None = field(repr=False)
    ca_file: str | None = None
    allow_http: bool = False

    async def metadata(self, net: Net) -> Json:
        with contextlib.closing(self._http(net)) as http:
            document = await fetch_metadata(http, net.limits, self.issuer)
        if not same_issuer(document["issuer"], self.issuer):
            raise unavailable(f"The metadata is for the issuer {document['issuer']!r}", self.issuer)
        return document

    async def grant(self, net: Net, metadata: Json, form: dict[str, str]) -> Json:
        """Raises GrantRefused, or a LockgateError if the server could not be asked."""
        status, answer = await self._post(net, metadata, "token_endpoint", form)
        if status == 200:
            return answer
        if status not in (400, 401, 403):
            raise unavailable(f"The token endpoint answered HTTP {status}", self.issuer)
        words = (answer.get("error") or f"HTTP {status}", answer.get("error_description"))
        said = ": ".join(str(it) for it in words if it)
        for secret in filter(None, (self.client_secret, *map(form.get, _SECRETS))):
            said = said.replace(secret, "[masked]")
        raise GrantRefused(said[:300])

    async def revoke(self, net: Net, metadata: Json, token: str) -> bool:
        """RFC 7009. Whether it worked."""
        with contextlib.suppress(LockgateError):
            status, _ = await self._post(net, metadata, "revocation_endpoint", {"token": token})
            return status == 200
        return False

    async def _post(
        self, net: Net, metadata: Json, endpoint: str, form: dict[str, str]
    ) -> tuple[int, Json]:
        if type(url := metadata.get(endpoint)) is not str:
            raise unavailable(f"The metadata has no {endpoint}", self.issuer)
        headers = {
            "Content-Type": "application/x-www-form-urlencoded",
            "Accept": "application/json",
        }
        methods, secret = metadata.get("token_endpoint_auth_methods_supported"), self.client_secret
        if secret and (type(methods) is not list or "client_secret_basic" in methods):
            headers["Authorization"] = basic(self.client_id, secret)
        else:
            form = (
                form | {"client_id": self.client_id} | ({"client_secret": secret} if secret else {})
            )
        limits = net.limits
        with contextlib.closing(self._http(net)) as http:
            reply = await http.fetch(
                "POST",
                url,
                headers=headers,
                body=urlencode(form).encode(),
                max_bytes=limits.manifest_bytes,
                seconds=limits.manifest_seconds,
            )
        with contextlib.suppress(RpcError):
            return reply.status, as_object(wire.loads(reply.body, limits.json_depth))
        return reply.status, {}

    def _http(self, net: Net) -> Client:
        return net.client(self.issuer, ca_file=self.ca_file, allow_http=self.allow_http)
