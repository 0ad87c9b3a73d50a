"""Which URLs may be asked for. No I/O: the guard checks addresses."""

import functools
from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import quote, urljoin, urlsplit

from msgspec import Struct

from lockgate.config.schema import Rules
from lockgate.net.guard import zone_of
from lockgate.protocol import lazy
from lockgate.protocol.errors import ServerError
from lockgate.protocol.text import one_line

_PORTS = {"http": 80, "https": 443}
_HOST_NAME = lazy.regex(r"[a-z0-9_.-]+")
_CONTROL = lazy.regex(r"[\x00-\x1f\x7f]")


class Url(Struct, frozen=True):
    scheme: str
    host: str  # ASCII, in lower case, without brackets.
    port: int
    authority: str  # As in the Host header.
    origin: str
    path: str
    query: str  # With its question mark.
    address: IPv4Address | IPv6Address | None  # If the host is one.
    loopback: bool  # Whether the URL itself says so, whatever DNS might (RFC 6761, section 6.3).

    def __hash__(self) -> int:
        return hash(self.origin)  # Each request needs it, and an address is slow to hash.

    def __str__(self) -> str:
        return self.origin + self.path  # People put tokens in the query.


def parse(url: str) -> Url:
    """Raises ServerError for anything but a plain http or https URL."""
    try:
        return _parse(url) if len(url) < 2000 else _parse.__wrapped__(url)
    except ValueError as error:
        raise ServerError("url_invalid", f"Not a usable URL: {error}").never_ran() from None


@functools.lru_cache(maxsize=1024)
def _parse(url: str) -> Url:
    if _CONTROL.search(url):
        raise ValueError("it holds a control character")
    try:
        parts = urlsplit(url)
        host, port = _ascii(parts.hostname or ""), parts.port
    except ValueError:  # Its message could quote a password.
        raise ValueError("its host or port is malformed") from None
    if parts.scheme not in _PORTS:
        raise ValueError("it must begin with https:// or http://")
    if "@" in parts.netloc:
        raise ValueError("it holds a user name or password, which belong in a header")
    try:
        address = ip_address(host)
    except ValueError:
        address = None
    if port == 0 or "%" in host or not (address or _HOST_NAME.fullmatch(host)):
        raise ValueError("its host or port is malformed")
    port = port or _PORTS[parts.scheme]
    authority = f"[{host}]" if ":" in host else host
    if port != _PORTS[parts.scheme]:
        authority += f":{port}"
    path, query = (quote(part, safe="%/?:@!$&'()*+,;=[]") for part in (parts.path, parts.query))
    origin = f"{parts.scheme}://{authority}"
    path, query = path or "/", query and f"?{query}"
    named = f".{host}".removesuffix(".").endswith(".localhost")
    loopback = zone_of(address) == "loopback" if address else named
    return Url(parts.scheme, host, port, authority, origin, path, query, address, loopback)


def _ascii(host: str) -> str:
    if host.isascii():
        return host.encode("idna").decode()  # Which checks the length of each label.
    import idna  # The standard codec maps some names to other people's (IDNA 2003).

    return idna.encode(host, uts46=True).decode()


def origin(url: str) -> str:
    """Such as "https://example.com:8443": in lower case, and without a default port."""
    return parse(url).origin


def check_url(url: str, rules: Rules, *, allow_http: bool = False) -> Url:
    """The parsed URL, if its form and scheme are allowed. Raises ServerError."""
    parsed = parse(url)
    if parsed.scheme == "https" or (rules.plain_http and (allow_http or parsed.loopback)):
        return parsed
    remedy = "Use https://" + (", or set `allow_http = true`." if rules.plain_http else ".")
    problem = "Plain http:// is refused"
    raise ServerError(
        "plain_http_refused", problem, endpoint=str(parsed), remedy=remedy
    ).never_ran()


def redirect(url: Url, status: int, location: str, *, allowed: bool) -> Url:
    """Where to go next: only a same-origin 307 or 308 that adds or drops a final slash is
    followed, since any other could carry credentials and arguments somewhere unapproved."""
    try:
        to = parse(urljoin(f"{url}{url.query}", location))
    except (ServerError, ValueError):
        where, remedy = "a URL that cannot be used", "Check the URL."
    else:
        same = (to.origin, to.query) == (url.origin, url.query)
        slash = to.path == url.path + "/" or url.path == to.path + "/"
        if allowed and status in (307, 308) and same and slash:
            return to
        where = one_line(str(to)[:500])
        remedy = f"If that is the server you mean, use {where} as its URL."
    problem = f"The server redirects (HTTP {status}) to {where}, which is not followed"
    error = ServerError("redirect_refused", problem, endpoint=str(url), remedy=remedy)
    # A 302 or 303 may be how a server says that it has done the work.
    raise error if status in (302, 303) else error.never_ran()
