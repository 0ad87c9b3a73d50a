"""An entry's [oauth] table as the SDK's settings."""

import secrets
import time
from collections.abc import Sequence

import jwt
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from mcp.client.oauth import AssertionProvider, RegisteredClient, ServerSettings, client_credentials

from lockgate.model.entry import OAuth
from lockgate.model.server import Target

_CURVES = {"secp256r1": "ES256", "secp384r1": "ES384", "secp521r1": "ES512", "secp256k1": "ES256K"}
_ASSERTION_SECONDS = 300


def settings_of(target: Target, scopes: Sequence[str]) -> ServerSettings:
    """With no `scopes`, a person is asked for those that the server suggests. Raises ValueError."""
    oauth, machine = target.oauth, target.entry.auth == "client_credentials"
    if oauth.issuer and not oauth.issuer.lower().startswith(("https://", "http://")):
        raise ValueError("`issuer` is a URL, and begins with https://")
    if (oauth.client_secret or oauth.private_key) and not oauth.client_id:
        raise ValueError("a secret or a key takes a `client_id`")
    client = None
    if oauth.client_id and oauth.issuer:
        client = RegisteredClient(
            issuer=oauth.issuer,
            client_id=oauth.client_id,
            client_secret=oauth.client_secret,
            assertion_provider=_signer(oauth),
        )
    if machine and not (oauth.client_id and (oauth.client_secret or oauth.private_key)):
        raise ValueError(
            "client credentials take `client_id`, and `client_secret` or `private_key`"
        )
    omitted: dict[str, str | None] = {"resource": None} if oauth.resource is False else {}
    # Client credentials have no authorization request, so Auth0 takes `audience` with the grant.
    granting = oauth.authorize_params if machine and client else {}
    return ServerSettings(
        client=client,
        issuer=oauth.issuer,
        resource=oauth.resource or None,
        grant=client_credentials if machine and client else None,
        scopes=list(dict.fromkeys(scopes)) if scopes or machine else None,
        allow_fixed_redirect_uri=oauth.redirect_path is not None,
        authorization_params={**oauth.authorize_params, **omitted},
        token_params={**granting, **omitted},
        assume_pkce_support=oauth.assume_pkce,
        allow_insecure_http=target.entry.allow_http,
    )


def _signer(oauth: OAuth) -> AssertionProvider | None:
    """Signs a client assertion (RFC 7523) for an issuer."""
    if not (pem := oauth.private_key):
        return None

    def sign(audience: str) -> str:
        now, client = int(time.time()), oauth.client_id
        claims = {"iss": client, "sub": client, "aud": audience, "jti": secrets.token_urlsafe()}
        return jwt.encode({**claims, "iat": now, "exp": now + _ASSERTION_SECONDS}, pem, algorithm)

    async def provider(audience: str) -> str:
        return sign(audience)

    try:
        algorithm = oauth.signing_algorithm or _algorithm(pem)
        sign("a trial, so that a bad key is reported as one")
    except (
        ValueError,
        TypeError,
        KeyError,
        NotImplementedError,
        UnsupportedAlgorithm,
        jwt.PyJWTError,
    ):
        raise ValueError("`private_key` is not an unencrypted PEM key for that algorithm") from None
    return provider


def _algorithm(pem: str) -> str:
    key = load_pem_private_key(pem.encode(), None)
    if isinstance(key, ec.EllipticCurvePrivateKey):
        return _CURVES[key.curve.name]
    return "RS256" if isinstance(key, rsa.RSAPrivateKey) else "EdDSA"
