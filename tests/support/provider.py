"""A real OpenID provider (npm's oidc-provider) on loopback, and a browser to sign in with."""

import asyncio
import contextlib
import json
import subprocess
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlencode, urljoin, urlsplit

from tests.support import needs, processes

CLIENT_ID, CLIENT_SECRET = "gateway", "the-provider-client-secret"
_HOSTS = ("127.0.0.1", "localhost", "::1")


@dataclass
class Page:
    url: str
    status: int
    headers: object
    text: str


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_):
        return None


class Browser:
    """Keeps cookies, follows redirects on loopback, and fills in the provider's login page."""

    def __init__(self, user="an"):
        self.user = user
        self.history = []
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor(), _NoRedirects()
        )

    def request(self, url, data=None, headers=None):
        """One request. `data` is a form or bytes."""
        assert urlsplit(url).hostname in _HOSTS, url
        body = urlencode(data).encode() if isinstance(data, dict) else data
        try:
            response = self._opener.open(urllib.request.Request(url, body, headers or {}))
        except urllib.error.HTTPError as error:
            response = error
        self.history.append(url)
        with response:
            return Page(url, response.status, response.headers, response.read().decode())

    def open(self, url, form=None, *, stop_at=None):
        """The last page. A URL that holds `stop_at` is not asked for: its Page has status 0."""
        for _ in range(20):
            if stop_at and stop_at in urlsplit(url).path:
                return Page(url, 0, {}, "")
            page, form = self.request(url, form), None
            if location := page.headers.get("Location"):
                url = urljoin(url, location)
            elif '<input name="user">' in page.text:
                form = {"user": self.user}
            else:
                return page
        raise AssertionError(f"A redirect loop: {self.history}")

    async def visit(self, url, form=None, *, stop_at=None):
        """`open`, for when a server on the way runs in this event loop."""
        return await asyncio.to_thread(self.open, url, form, stop_at=stop_at)


@dataclass
class Provider:
    issuer: str
    port: int

    @property
    def introspection_url(self):
        return f"{self.issuer}/token/introspection"

    def token(self, user, resource, *, scopes=(), groups=None, opaque=False, seconds=3600):
        """An access token for `resource`, made by the provider without a browser."""
        wish = {"user": user, "resource": resource, "scope": " ".join(scopes), "groups": groups}
        return self._ask("token", wish | {"opaque": opaque, "seconds": seconds})

    def events(self):
        """The type of each grant so far, and "revoked" for each revocation."""
        return self._ask("events", {})

    def _ask(self, what, wish):
        page = Browser().request(f"{self.issuer}/test/{what}", json.dumps(wish).encode())
        assert page.status == 200, page.text
        return json.loads(page.text)


@contextlib.contextmanager
def provider(
    *,
    port=None,
    redirect_uris=(),
    clients=(),
    groups=None,
    scopes=("read", "write"),
    seconds=3600,
    opaque=False,
):
    """Each start has a new signing key. It knows the client CLIENT_ID (with `redirect_uris`) and
    any other `clients`, registers new ones, rotates refresh tokens, and lets anyone in under the
    name they type. `groups` maps a user to their `groups` claim, in ID and access tokens."""
    if not (needs.NODE_MODULES / "oidc-provider").exists():
        needs.missing("oidc-provider is not installed: run `npm install` in tests/node")
    port = port or processes.free_port()
    known = {
        "client_id": CLIENT_ID,
        "client_secret": CLIENT_SECRET,
        "redirect_uris": list(redirect_uris) or ["http://127.0.0.1/unused"],
        "grant_types": ["authorization_code", "refresh_token", "client_credentials"],
    }
    settings = {"port": port, "clients": [known, *clients], "groups": groups or {}}
    settings |= {"scopes": list(scopes), "seconds": seconds, "opaque": opaque}
    command = [needs.node(), Path(__file__).with_suffix(".mjs"), json.dumps(settings)]
    with processes.listening(command, port, stdout=subprocess.DEVNULL):
        yield Provider(f"http://127.0.0.1:{port}", port)
