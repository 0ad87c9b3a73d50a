"""The hosts in a confined server's `network` list: how they are written, and what they cover."""

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from ipaddress import IPv6Address, ip_address

from msgspec import Struct

from lockgate.protocol import lazy

ANY_PUBLIC = "*"
THIS_MACHINE = "localhost"

_FORM = lazy.regex(r"(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<name>[^:]+))(?::(?P<port>[0-9]{1,5}))?")
# The last label is no number, which a resolver would read as part of an address.
_NAME = lazy.regex(r"(?:[a-z0-9_][a-z0-9_-]{0,62}\.)*(?![0-9]+$|0x)[a-z0-9_][a-z0-9_-]{0,62}")
_URL = lazy.regex(r"(?<![\w+])([a-z][a-z0-9+]*)://(?:[^\s/]*@)?([\w.:,\[\]-]+)", re.IGNORECASE)
_SETTING = lazy.regex(r"(.*?)(?:HOST|HOSTNAME|HOSTS|ADDR|ADDRESS|ENDPOINT|SERVER|DOMAIN|BROKERS)")
_NO_HOST = ("file", "sqlite", "s3", "gs", "unix")  # Schemes.
_SCHEME_PORTS = {
    "http": 80,
    "ws": 80,
    "https": 443,
    "wss": 443,
    "postgres": 5432,
    "postgresql": 5432,
    "mysql": 3306,
    "redis": 6379,
    "rediss": 6379,
    "mongodb": 27017,
    "bolt": 7687,
    "amqp": 5672,
}
_PREFIX_PORTS = {"PG": 5432, "POSTGRES": 5432, "MYSQL": 3306, "REDIS": 6379, "MONGO": 27017}


class Host(Struct, frozen=True):
    name: str  # A name, "*.name", an address, ANY_PUBLIC or THIS_MACHINE.
    port: int | None = None  # None: any.

    def __str__(self) -> str:
        name = f"[{self.name}]" if ":" in self.name else self.name
        return f"{name}:{self.port}" if self.port else name

    def covers(self, other: "Host") -> bool:
        """By the words alone. What a name resolves to is for the address guard to judge."""
        if self.port not in (None, other.port):
            return False
        if self.name == ANY_PUBLIC:
            return other.name != THIS_MACHINE
        wildcard = self.name.startswith("*.")
        return other.name.endswith(self.name[1:]) if wildcard else other.name == self.name


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Host:
    """Raises ValueError. Every way to write this machine gives THIS_MACHINE."""
    found = _FORM.fullmatch(text.lower())
    name = found and _name(found["v6"] or found["name"])
    port = int(found["port"]) if found and found["port"] else None
    if not name or not (port is None or 0 < port < 65536):
        raise ValueError(
            f"{text[:300]!r} is not a host. Write it as in api.example.com, *.example.org:8443,"
            " 127.0.0.1:5432 or [2001:db8::1], in ASCII and with no scheme or path"
        )
    return Host(name, port)


def _name(text: str) -> str | None:
    with contextlib.suppress(ValueError):
        address = ip_address(text)
        if isinstance(address, IPv6Address) and address.ipv4_mapped:
            address = address.ipv4_mapped
        return THIS_MACHINE if address.is_loopback or address.is_unspecified else str(address)
    name = text.removesuffix(".")
    if name == ANY_PUBLIC or (len(name) <= 253 and _NAME.fullmatch(name.removeprefix("*."))):
        return THIS_MACHINE if name.endswith(".localhost") else name
    return None


def check_host(text: str) -> str:
    """The host as it is stored and shown. Raises ValueError."""
    return str(parse(text))


def describe(text: str) -> str:
    host = parse(text)
    if host.name == THIS_MACHINE:
        return f"port {host.port} of this machine" if host.port else "this machine's ports"
    if host.name == ANY_PUBLIC:
        return "any public host" + (f" on port {host.port}" if host.port else "")
    return str(host)


def narrower(
    first: bool | tuple[str, ...], second: bool | tuple[str, ...]
) -> bool | tuple[str, ...]:
    """No more than either allows."""
    if isinstance(first, bool):
        return first and second
    if isinstance(second, bool):
        return second and first
    kept = [it for it in first if _is_within(it, second)]
    return tuple(dict.fromkeys(kept + [it for it in second if _is_within(it, first)]))


def _is_within(text: str, others: Iterable[str]) -> bool:
    """A host that is named may be private, so a wildcard does not hold it."""
    host = parse(text)
    wildcard = host.name.startswith("*")
    return any(it.covers(host) and (wildcard or it.name == host.name) for it in map(parse, others))


def named_hosts(args: Sequence[str], env: Mapping[str, str]) -> tuple[str, ...]:
    """The hosts that an entry names: in URLs, and in settings such as PGHOST or --host.

    Never all of this machine's ports, nor a proxy, through which any host is reached.
    """
    settings = [*env.items(), *_options(args)]
    values = {name.upper(): value for name, value in settings}
    found: list[tuple[str, object]] = []  # Each with the port that is meant if it has none.
    clusters: list[str] = []
    for name, value in settings:
        if "PROXY" in name.upper():
            continue
        for prefix, authority in _URL.findall(value):
            scheme, _, variant = prefix.lower().partition("+")
            if (
                variant == "srv"
                and authority.count(".") >= 2
                and len(authority) < 250
                and _NAME.fullmatch(authority.lower())
            ):
                # DNS lists the members of such a cluster, which must be in the same domain.
                clusters.append(f"*.{authority.lower().partition('.')[2]}")
            elif scheme not in _NO_HOST:
                found += [(it, _SCHEME_PORTS.get(scheme)) for it in authority.split(",")]
        if setting := _SETTING.fullmatch(name.upper()):
            usual = next((n for it, n in _PREFIX_PORTS.items() if setting[1].startswith(it)), None)
            port = values.get(f"{setting[1]}PORT", usual)
            # A bare word may be anything, unless the setting says that it is a host.
            words = [
                it for it in value.split(",") if "HOST" in name.upper() or set(it) & {".", ":"}
            ]
            found += [(it.strip(), port) for it in words]
    named = filter(None, (_named(text, port) for text, port in found))
    return tuple(dict.fromkeys([*named, *clusters]))


def _options(args: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each argument as a value, with the option that it belongs to, if any."""
    for before, word in zip(["", *args], args, strict=False):
        name, equals, value = word.partition("=")
        if equals and re.fullmatch(r"[\w-]+", name):
            yield name.lstrip("-"), value
        elif not word.startswith("-"):
            yield before.lstrip("-") if before.startswith("-") and "=" not in before else "", word


def _named(text: str, port: object) -> str | None:
    with contextlib.suppress(ValueError):
        host = parse(text)
        if host.name == THIS_MACHINE and not host.port:
            host = parse(f"{THIS_MACHINE}:{port}")
        return None if "*" in host.name else str(host)
    return None
