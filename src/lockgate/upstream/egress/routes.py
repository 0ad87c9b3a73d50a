"""Where a confined server's lookups and connections may go.

A server gets a name's real addresses, so its own checks on them still hold. A connect() gives only
an address, so each address is remembered with the names that led to it.
"""

import asyncio
import contextlib
import itertools
import socket
from collections.abc import Mapping, Sequence
from ipaddress import IPv4Network, ip_address
from typing import Literal

from msgspec import Struct

from lockgate.model import hosts
from lockgate.model.hosts import THIS_MACHINE, Host
from lockgate.net import firewall, guard, own_ports
from lockgate.net.firewall import Destination, Refused
from lockgate.net.guard import Address
from lockgate.upstream.egress import Egress, dns, proxying
from lockgate.upstream.egress.connects import is_listening

_NAMES, _LOOKUPS_AT_ONCE, _DNS_PORT = 2048, 4, 53
_STAND_INS = IPv4Network("198.18.0.0/15")  # Reserved (RFC 2544). For names that a proxy resolves.


class Route(Struct, frozen=True):
    host: str
    port: int
    addresses: Sequence[Address]  # Each has passed. Empty if only a proxy can resolve the host.
    local: bool


class Routes:
    def __init__(self, egress: Egress, environ: Mapping[str, str]) -> None:
        self._egress, self._environ = egress, environ
        self._exits = {_DNS_PORT, *proxying.ports(environ)}
        self._names: dict[str, Sequence[Address]] = {}  # The latest lookup is the last.
        self._stand_ins: dict[str, Address] = {}
        self._unused = map(ip_address, itertools.count(int(_STAND_INS[1])))
        self._lookups = asyncio.Semaphore(_LOOKUPS_AT_ONCE)  # They share our threads.

    async def answer(self, question: dns.Question) -> bytes:
        """Raises OSError if the resolver has no answer for now."""
        no_such_name = question.answer(code=dns.NO_SUCH_NAME)
        try:
            name = hosts.parse(question.name).name
        except ValueError:
            return no_such_name
        if name == THIS_MACHINE:
            return question.answer([ip_address("127.0.0.1"), ip_address("::1")])
        if question.type not in dns.KNOWN_TYPES:  # Such as a reverse lookup, which names no host.
            return question.answer()
        if not firewall.may_look_up(name, self._allowed()):
            self._egress.refuse(Refused(name))
            return no_such_name
        if question.type in dns.SERVICE_TYPES:
            return await dns.ask(question)
        return question.answer(found) if (found := await self._resolve(name)) else no_such_name

    async def _resolve(self, name: str) -> Sequence[Address]:
        try:
            async with self._lookups:
                found = await self._egress.net().resolve(name)
        except OSError as error:
            if proxying.applies(name, self._environ) and len(self._stand_ins) < _NAMES:
                if name not in self._stand_ins:
                    self._stand_ins[name] = next(self._unused)
                return [self._stand_ins[name]]
            if error.errno == socket.EAI_AGAIN:
                raise
            return []
        # The server may still use an address from an earlier answer.
        self._names[name] = list(dict.fromkeys([*found, *self._names.pop(name, ())]))[:64]
        if len(self._names) > _NAMES:
            del self._names[next(iter(self._names))]
        return found

    def find(self, address: Address, port: int) -> Route | None:
        """None if it is refused."""
        allowed, rules = self._allowed(), self._egress.net().rules

        def refusal(name: str, to: Address | None) -> Refused | None:
            owner = _owner(to, port) if to else "other"
            return firewall.refusal(
                Destination(Host(name, port), to, owner), allowed, rules, self._exits
            )

        if name := next((name for name, it in self._stand_ins.items() if it == address), None):
            if refused := refusal(name, None):
                self._egress.refuse(refused)
            return None if refused else Route(name, port, [], local=False)

        names = [name for name, found in reversed(self._names.items()) if address in found]
        local, literal = _is_local(address), hosts.parse(str(Host(str(address)))).name
        for name in (*names, literal):
            if not refusal(name, address):
                # A server cannot try the next address itself: its connect() has succeeded by then.
                others = [it for it in self._names.get(name, ()) if it != address]
                passed = [address, *(it for it in others if not refusal(name, it))]
                return Route(name, port, passed, local)
        # Programs probe for ports, their own too. With nothing there, a grant would not help.
        if (not local or is_listening(port)) and (
            refused := refusal([*names, literal][0], address)
        ):
            self._egress.refuse(refused)
        return None

    def _allowed(self) -> list[Host]:
        listed = self._egress.hosts()
        return [] if isinstance(listed, bool) else [hosts.parse(it) for it in listed]


def _owner(address: Address, port: int) -> Literal["other", "machine", "lockgate"]:
    if not _is_local(address):
        return "other"
    return "lockgate" if own_ports.is_marked(port) else "machine"


def _is_local(address: Address) -> bool:
    """Connecting a UDP socket sends nothing, and shows which address of ours would be used."""
    if guard.zone_of(address) == "loopback":
        return True
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((str(address), 9))
        return ip_address(probe.getsockname()[0]) == address
    return False
