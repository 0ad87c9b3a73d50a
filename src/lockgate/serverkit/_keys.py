"""Keys in a fixed header, for clients that cannot use OAuth."""

import hashlib
import hmac
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import UTC, datetime

from mcp.server.auth.middleware.auth_context import AuthContextMiddleware
from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send


@dataclass(frozen=True)
class Key:
    """One caller's secret. To rotate, list the new and the old under one name for a while."""

    name: str
    secret: str = field(repr=False)
    _: KW_ONLY
    scopes: Sequence[str] = ()
    expires: datetime | None = None

    def __post_init__(self) -> None:
        # An unset variable must not turn into a key that an empty header matches.
        if len(self.secret) < 16 or not all("!" <= c <= "~" for c in self.secret):
            raise ValueError(f"The key {self.name!r} needs 16 or more ASCII characters, no spaces")
        if isinstance(self.scopes, str):
            raise TypeError("scopes is a list of strings")
        if self.expires and self.expires.tzinfo is None:
            raise ValueError(f"The expiry of the key {self.name!r} needs a time zone")


def require_keys(
    app: Starlette,
    keys: Iterable[Key] | Callable[[], Iterable[Key]],
    *,
    header: str = "X-API-Key",
) -> None:
    """Make every route of `app` answer 401 unless `header` holds one of `keys`.

    A function is asked on each request, so keys can change without a restart. Handlers learn the
    key's name and scopes from the SDK's `get_access_token()`.
    """
    current = keys if callable(keys) else list(keys).copy
    if not (callable(keys) or all(isinstance(key, Key) for key in current())):
        raise TypeError("Each key must be a Key(name, secret)")
    app.add_middleware(_KeyGuard, current, header)


class _KeyGuard:
    def __init__(self, app: ASGIApp, keys: Callable[[], Iterable[Key]], header: str) -> None:
        self._app = AuthContextMiddleware(app)
        self._keys = keys
        self._header = header

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            sent = Headers(scope=scope).get(self._header, "").removeprefix("Bearer ")
            if (key := self._find(sent)) is None:
                problem = {"error": f"Send a valid key in the {self._header} header"}
                challenge = {"WWW-Authenticate": 'Key realm="mcp"'}
                await JSONResponse(problem, 401, challenge)(scope, receive, send)
                return
            token = AccessToken(token=sent, client_id=key.name, scopes=list(key.scopes))
            scope["user"] = AuthenticatedUser(token)
        await self._app(scope, receive, send)

    def _find(self, sent: str) -> Key | None:
        digest, now = _digest(sent), datetime.now(UTC)
        same = [key for key in self._keys() if hmac.compare_digest(_digest(key.secret), digest)]
        return next((key for key in same if key.expires is None or now < key.expires), None)


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()  # Equal lengths, so that none leaks.
