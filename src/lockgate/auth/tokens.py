"""Verifying the access tokens that callers bring from an identity provider.

- Issuer, expiry and audience are checked on every use, and a token that lacks one is refused.
  (Only an answer by introspection may leave out the issuer.)
- A signature counts only under a public key that the issuer publishes. Nothing in a token says
  where to fetch from.
- InvalidToken is the caller's fault; a LockgateError means that the provider could not be asked.
- No message here quotes a token or a claim, so each is safe in a header.
"""

import hashlib
import re
import time
from collections import OrderedDict
from collections.abc import Collection
from typing import Any
from urllib.parse import urlencode

from msgspec.structs import replace

from lockgate.auth import entra
from lockgate.auth.tokens_issuer import (
    CachedDocument,
    basic,
    fetch_metadata,
    fetch_object,
    same_issuer,
    unavailable,
)
from lockgate.config.files import Config
from lockgate.config.limits import Limits
from lockgate.config.schema import Identity
from lockgate.config.variables import Expander
from lockgate.net.client import Net
from lockgate.protocol import wire
from lockgate.protocol.errors import RpcError
from lockgate.protocol.wire import Json, at
from lockgate.store import SECRETS, Store

# A provider's users get names of their own, so that none can pose as "local" or a key's user.
USER_PREFIX = "sso:"
CLIENT_PREFIX = "sso-client:"

VERDICT_SECONDS = 30  # How long a revoked token or a withdrawn key may go unnoticed here.
KEYS_SECONDS = 300
PAUSE_SECONDS = 2  # Between fetches that unknown key ids can cause.
_VERDICTS = 10_000
_CLOCK_SKEW = 60  # For "not before" alone: an expired token is never accepted.
_BEARER = re.compile(r"[!-~]{1,16384}")
_GUID = re.compile(r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")
_ACCESS_CLAIMS = ("scope", "scp", "client_id", "appid", "azpacr", "idtyp")
_KEY_TYPES = {
    **dict.fromkeys(("RS256", "RS384", "RS512", "PS256", "PS384", "PS512"), "RSA"),
    **dict.fromkeys(("ES256", "ES384", "ES512"), "EC"),
    "EdDSA": "OKP",
}


class InvalidToken(Exception):
    """The token must be refused, for the reason given."""

    code = "unauthenticated"


class ExpiredToken(InvalidToken):
    code = "token_expired"


class GroupsOmitted(InvalidToken):
    """Rules go by groups, so a user whose groups are unknown cannot be judged."""

    code = "groups_overage"


class IdentityProvider:
    def __init__(self, identity: Identity, net: Net, limits: Limits) -> None:
        self.identity = identity
        self._limits = limits
        self._issuer = net.client(identity.issuer, ca_file=identity.ca_file)
        self._jwks, self._introspection = (
            net.client(url, ca_file=identity.ca_file) if url else self._issuer
            for url in (identity.jwks_url, identity.introspection_url)
        )
        stale = limits.metadata_cache_seconds
        self._metadata = CachedDocument(self._fetch_metadata, pause=PAUSE_SECONDS, stale=stale)
        self._keys = CachedDocument(self._fetch_keys, pause=PAUSE_SECONDS, stale=stale)
        self._verdicts: OrderedDict[bytes, tuple[float, Json]] = OrderedDict()

    def close(self) -> None:
        for client in {self._issuer, self._jwks, self._introspection}:
            client.close()

    async def metadata(self) -> Json:
        return await self._metadata.get(self._limits.manifest_cache_max_seconds)

    async def verify(self, token: str, audiences: Collection[str]) -> Json:
        """The claims of an access token that was issued for one of `audiences`."""
        if not _BEARER.fullmatch(token):
            raise InvalidToken("The token is malformed")
        digest = hashlib.sha256(token.encode()).digest()
        until, claims = self._verdicts.get(digest, (0, {}))
        if until <= time.monotonic():
            url = self.identity.introspection_url
            claims = await (self._introspect(url, token) if url else self._signed_claims(token))
            if not _is_access_token(claims) or (
                not url and _may_be_id_token(claims, self.identity.client_id)
            ):
                raise InvalidToken("The token is not an access token")
            self._verdicts[digest] = (time.monotonic() + VERDICT_SECONDS, claims)
            if len(self._verdicts) > _VERDICTS:
                self._verdicts.popitem(last=False)
        return check_claims(claims, self.identity.issuer, audiences, time.time())

    async def verify_jwt(self, token: str, audiences: Collection[str]) -> Json:
        """The same by signature alone, as an ID token needs."""
        claims = await self._signed_claims(token)
        return check_claims(claims, self.identity.issuer, audiences, time.time())

    async def _signed_claims(self, token: str) -> Json:
        import jwt

        try:
            header = jwt.get_unverified_header(token)
        except (jwt.PyJWTError, ValueError, RecursionError):
            raise InvalidToken("The token is not a JWT") from None
        if type(algorithm := header.get("alg")) is not str or algorithm not in _KEY_TYPES:
            raise InvalidToken("The token is not signed with a public-key algorithm")
        for max_age in (KEYS_SECONDS, 0):  # The issuer may have rotated its keys since we looked.
            for key in await self._keys.get(max_age):
                if not _fits(key, algorithm, header.get("kid")):
                    continue
                try:
                    payload = jwt.PyJWS().decode(token, jwt.PyJWK(key, algorithm), [algorithm])
                    claims = wire.loads(payload, self._limits.json_depth)
                except (jwt.PyJWTError, RpcError, ValueError, TypeError):
                    continue
                if type(claims) is dict:
                    return claims
        raise InvalidToken("The token is not signed by a key of the issuer")

    async def _introspect(self, url: str, token: str) -> Json:
        headers = {"Content-Type": "application/x-www-form-urlencoded"}
        if client_id := self.identity.client_id:
            headers["Authorization"] = basic(client_id, self.identity.client_secret or "")
        form = urlencode({"token": token, "token_type_hint": "access_token"})
        claims = await fetch_object(self._introspection, self._limits, url, headers, form)
        if claims.get("active") is not True:
            raise InvalidToken("The token is not active")
        return {"iss": self.identity.issuer} | claims  # Optional, since the issuer itself answers.

    async def _fetch_metadata(self) -> Json:
        issuer = self.identity.issuer
        document = await fetch_metadata(self._issuer, self._limits, issuer)
        if not same_issuer(document["issuer"], issuer):
            raise unavailable(f"The metadata is for the issuer {document['issuer']!r}", issuer)
        return document

    async def _fetch_keys(self) -> list[Json]:
        url = self.identity.jwks_url or (await self.metadata()).get("jwks_uri")
        if type(url) is not str:
            raise unavailable("The metadata has no jwks_uri", self.identity.issuer)
        keys = (await fetch_object(self._jwks, self._limits, url)).get("keys")
        if type(keys) is not list:
            raise unavailable("The answer is not a key set", url)
        return [key for key in keys if type(key) is dict]


def _fits(key: Json, algorithm: str, key_id: Any) -> bool:
    return bool(
        key.get("kty") == _KEY_TYPES[algorithm]
        and key.get("alg", algorithm) == algorithm
        and key.get("use", "sig") == "sig"
        and key_id in (None, key.get("kid"))
    )


def _is_access_token(claims: Json) -> bool:
    """Introspection answers for refresh tokens too (RFC 7662, section 2.1), and an ID token is
    signed by the same keys. Providers mark the kind under one of three names."""
    kinds = {str(claims.get(name)).lower() for name in ("token_type", "token_use", "typ")}
    return "at_hash" not in claims and kinds.isdisjoint(("id", "refresh", "refresh_token"))


def _may_be_id_token(claims: Json, client_id: str | None) -> bool:
    """Entra marks neither kind, and addresses both to an application's id. There only an access
    token says what was granted, or to which client."""
    audiences = _strings(claims.get("aud"))
    if not ("nonce" in claims or any(it == client_id or _GUID.fullmatch(it) for it in audiences)):
        return False
    for_another_client = claims.get("azp") not in (None, *audiences)  # An ID token's is its `aud`.
    return not (for_another_client or any(name in claims for name in _ACCESS_CLAIMS))


def check_claims(claims: Json, issuer: str, audiences: Collection[str], now: float) -> Json:
    if not same_issuer(claims.get("iss"), issuer):
        raise InvalidToken("The token is from another issuer, or names none")
    if type(claims.get("exp")) not in (int, float):
        raise InvalidToken("The token has no expiry")
    if claims["exp"] <= now:
        raise ExpiredToken("The token has expired")
    if type(start := claims.get("nbf", 0)) not in (int, float) or start > now + _CLOCK_SKEW:
        raise InvalidToken("The token is not valid yet")
    if not any(audience in audiences for audience in _strings(claims.get("aud"))):
        raise InvalidToken("The token is for another audience, or names none")
    if claims.get("cnf"):  # RFC 9449, section 7.2: a bound token must not work as a bearer's.
        raise InvalidToken("The token is bound to a key, and only bearer tokens are taken")
    return claims


def scopes_of(claims: Json) -> frozenset[str]:
    """RFC 9068 says `scope`; Entra and Okta say `scp`. Entra gives a program only roles."""
    granted = claims.get("scope", claims.get("scp", entra.roles(claims)))
    return frozenset(" ".join(_strings(granted)).split())


def groups_of(claims: Json, identity: Identity) -> frozenset[str]:
    name = identity.groups_claim
    if entra.omits(claims, name):
        raise GroupsOmitted(
            "The provider left out the token's groups, as Entra does above 200 (group overage)."
            " An admin must have it send only the groups assigned to the application,"
            " or use app roles and set groups_claim to roles."
        )
    roles = _strings(entra.roles(claims)) if name == "groups" else []
    return frozenset((*_strings(_claim(claims, name)), *roles))


def user_of(claims: Json, identity: Identity) -> str:
    prefix, name = USER_PREFIX, _claim(claims, identity.user_claim)
    if name is None and claims.get("sub") is None:  # A program's own token.
        prefix, name = CLIENT_PREFIX, claims.get("client_id")
    if type(name) is not str or not 0 < len(name) <= 255 or not name.isprintable():
        raise InvalidToken("The token does not name its user")
    if identity.user_claim == "email" and claims.get("email_verified") in (False, "false"):
        raise InvalidToken("The token's email address is not verified")
    return prefix + name


def _claim(claims: Json, name: str) -> Any:
    """A claim by its name, else by a dotted path such as Keycloak's realm_access.roles."""
    return claims[name] if name in claims else at(claims, name.split("."))


def _strings(value: Any) -> list[str]:
    return [item for item in (value if type(value) is list else [value]) if type(item) is str]


async def resolve_identity(config: Config, store: Store) -> Identity | None:
    """[identity] with its variables expanded."""
    if (identity := config.settings.identity) is None:
        return None
    expand = Expander(str(config.main_file.parent), await store.items(SECRETS))
    names = ("issuer", "audience", "jwks_url", "introspection_url", "client_id", "client_secret")
    expanded = {name: expand(value) for name in names if (value := getattr(identity, name))}
    return replace(identity, **expanded, ca_file=identity.ca_file and expand.path(identity.ca_file))
