"""What a connection needs to know about signing in, which is very little."""

import contextlib
from collections.abc import Mapping
from urllib.parse import quote

from lockgate.policy.finder import Finder
from lockgate.protocol import raw
from lockgate.protocol.errors import ServerError

_MASKED = 4  # An access and a refresh token, and the pair that calls in flight may still have.
_SHORTEST_MASKED = 16


class Credentials:
    """The credentials of one owner for one server. By itself, it is headers that never change."""

    def __init__(self, headers: Mapping[str, str] | None = None) -> None:
        self._headers = headers or {}

    async def headers(self) -> Mapping[str, str]:
        """The fixed headers and the current token. Cheap; may raise NeedsLogin."""
        return self._headers

    async def challenged(self, status: int, www_authenticate: str, sent: Mapping[str, str]) -> None:
        """Handle a 401 or 403 to a request with the headers `sent`.

        Returns if the request should be sent once more. Raises NeedsLogin or ServerError if not.
        """
        raise rejected(status)

    async def refused(self, status: int, www_authenticate: str) -> ServerError:
        """The error to raise when the second try was refused too."""
        return rejected(status)

    def masked(self, data: bytes) -> bytes:
        """What the server sent, without this user's own tokens."""
        return data


class OwnTokens(Credentials):
    """A user's tokens are masked on their own connection. In the host's masker, every user's
    would add to the cost of every call."""

    def __init__(self, mask: str) -> None:
        super().__init__()
        self._mask = mask
        self._recent: dict[str, set[str]] = {}  # Each with its spellings.
        self._finder = Finder(())

    def using(self, token: str | None) -> None:
        if token and token not in self._recent and len(token) >= _SHORTEST_MASKED:
            self._recent[token] = {token, token.replace("/", "\\/"), quote(token, safe="")}
            if len(self._recent) > _MASKED:
                del self._recent[next(iter(self._recent))]
            self._finder = Finder(set().union(*self._recent.values()))

    def masked(self, data: bytes) -> bytes:
        finder = self._finder
        if not finder.may_be_in(data):
            return data
        with contextlib.suppress(ValueError):  # It need not be JSON.
            if finder.in_json(data):
                data = raw.each_string(data, lambda text: finder.replace(text, self._mask))
        return finder.replace_bytes(data, self._mask)


def rejected(status: int) -> ServerError:
    """A refusal that signing in would not fix."""
    if status == 403:
        remedy = "Check what the account or key is allowed to do on that server."
        return ServerError("forbidden", "The server answered HTTP 403", remedy=remedy).never_ran()
    remedy = "Check the entry's `headers` and `auth`."
    problem = "The server wants credentials, and did not accept what was sent (HTTP 401)"
    return ServerError("credentials_rejected", problem, remedy=remedy).never_ran()
