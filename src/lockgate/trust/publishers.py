"""Which origins a publisher may speak for."""

from urllib.parse import urlsplit

from lockgate.config.schema import Publisher

_PORTS = {"http": 80, "https": 443}


def speaks_for(publisher: Publisher, url: str) -> bool:
    """`https://*.example.com` covers every name below example.com, but not example.com itself."""
    return any(_covers(origin, url) for origin in publisher.origins)


def same_endpoint(one: str, other: str) -> bool:
    """A final slash and the query, where people put tokens, make no difference."""
    try:
        return _parts(one) == _parts(other)
    except ValueError:
        return False


def _covers(origin: str, url: str) -> bool:
    try:
        scheme, pattern, port, _ = _parts(origin)
        its_scheme, host, its_port, _ = _parts(url)
    except ValueError:
        return False
    named = host.endswith(pattern[1:]) if pattern.startswith("*.") else host == pattern
    return named and (scheme, port) == (its_scheme, its_port)


def _parts(url: str) -> tuple[str, str, int | None, str]:
    parts = urlsplit(url)
    port = parts.port or _PORTS.get(parts.scheme)
    return parts.scheme, parts.hostname or "", port, parts.path.removesuffix("/")
