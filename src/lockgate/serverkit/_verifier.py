"""The gateway's token checks, in the shape of the SDK's TokenVerifier."""

import logging

from mcp.server.auth.provider import AccessToken

from lockgate.auth.tokens import IdentityProvider, InvalidToken, scopes_of
from lockgate.config.limits import Limits
from lockgate.config.schema import Identity, Rules
from lockgate.net.client import Net
from lockgate.net.urls import check_url
from lockgate.protocol.errors import LockgateError

log = logging.getLogger("lockgate.serverkit")


class OAuthVerifier:
    """Accepts unexpired tokens that `issuer` made for `audience`, the server's own URL.

    A token is checked against the issuer's published keys or, if `introspection_url` is given, by
    asking the issuer as the client `client_id`. Pass it as `MCPServer(token_verifier=...)`.
    """

    def __init__(
        self,
        issuer: str,
        audience: str,
        *,
        jwks_url: str | None = None,
        introspection_url: str | None = None,
        client_id: str | None = None,
        client_secret: str | None = None,
        ca_file: str | None = None,
    ) -> None:
        if not audience:
            raise ValueError("An audience is required: the URL that clients reach this server at")
        for url in (issuer, *filter(None, (jwks_url, introspection_url))):
            try:
                check_url(url, Rules(), allow_http=False)
            except LockgateError as error:
                raise ValueError(error.message) from None
        identity = Identity(
            issuer=issuer,
            jwks_url=jwks_url,
            introspection_url=introspection_url,
            client_id=client_id,
            client_secret=client_secret,
            ca_file=ca_file,
        )
        self._audience = audience
        self._net = Net(Rules(), Limits())
        self._provider = IdentityProvider(identity, self._net, Limits())

    async def verify_token(self, token: str) -> AccessToken | None:
        try:
            claims = await self._provider.verify(token, [self._audience])
        except InvalidToken as error:
            log.info("A token was refused: %s", error)
            return None
        except LockgateError as error:  # The SDK's interface has no way to say 503.
            log.warning("A token was refused because it could not be checked: %s", error)
            return None
        client = claims.get("client_id") or claims.get("azp") or claims.get("sub") or ""
        return AccessToken(
            token=token,
            client_id=str(client),
            scopes=sorted(scopes_of(claims)),
            expires_at=int(claims["exp"]),
            resource=self._audience,
            subject=str(claims["sub"]) if claims.get("sub") else None,
            claims=dict(claims),
        )

    async def close(self) -> None:
        """Close the connections to the issuer."""
        await self._net.close()
