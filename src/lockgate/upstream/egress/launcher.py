"""Runs just before bubblewrap, and becomes it: `launcher.py CHANNEL COMMAND READ WRITE`.

All four are descriptors. It waits for a message on the socket CHANNEL, which says that the file
COMMAND now holds the command line. Then it sends two messages back: a seccomp listener that reports
each connect(), and the relay's sockets. READ and WRITE are the ends of the pipe behind
bubblewrap's --info-fd.

A server's start can wait for this script, so it imports as little as it can.
"""

import _socket
import ctypes
import os
import struct
import sys

# The audit architecture, and the numbers of seccomp() and connect().
_MACHINES = {"x86_64": (0xC000003E, 317, 42), "aarch64": (0xC00000B7, 277, 203)}
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _USER_NOTIF = 0x7FFF0000, 0x7FC00000
_SET_MODE_FILTER, _NEW_LISTENER, _SPEC_ALLOW, _WAIT_KILLABLE_RECV = 1, 8, 4, 32
_PR_SET_NO_NEW_PRIVS, _NS_GET_USERNS = 38, 0xB701
_NEW_LINK, _NEW_ADDRESS, _REQUEST_CREATE, _NO_DAD, _IFA_LOCAL = 16, 20, 0x401, 2, 2
_LINK_INFO, _INFO_KIND, _INFO_DATA, _VETH_PEER = 18, 1, 2, 1
_NO_IPV6 = "/proc/sys/net/ipv6/conf/default/disable_ipv6"
_IGNORED_BY_PYTHON = (13, 25)  # SIGPIPE and SIGXFSZ.


def main() -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    if len(sys.argv) == 1:  # Only to see whether it can be done.
        _report_connects(libc)
        return
    channel, info = _socket.socket(fileno=int(sys.argv[1])), int(sys.argv[3])
    if not channel.recv(1):
        return
    with os.fdopen(int(sys.argv[2]), "rb") as file:
        command = file.read().split(b"\0")
    _send(channel, [_report_connects(libc)])
    if os.fork() == 0:
        _send(channel, _sockets_inside(libc, info))
        try:
            _look_online()
        finally:  # Only some programs care, so a system that cannot do it goes without.
            os._exit(0)
    channel.close()
    os.close(info)
    for number in _IGNORED_BY_PYTHON:
        libc.signal(number, None)
    os.execve(command[0], command, {})


def _report_connects(libc: ctypes.CDLL) -> int:
    architecture, seccomp, connect = _MACHINES[os.uname().machine]
    steps = [
        (_LOAD, 0, 0, 4),  # seccomp_data.arch
        (_JUMP_IF_EQUAL, 0, 3, architecture),
        (_LOAD, 0, 0, 0),  # seccomp_data.nr
        (_JUMP_IF_EQUAL, 0, 1, connect),
        (_RETURN, 0, 0, _USER_NOTIF),
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    _checked(libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    flags = _NEW_LISTENER | _SPEC_ALLOW
    listener = libc.syscall(seccomp, _SET_MODE_FILTER, flags | _WAIT_KILLABLE_RECV, program)
    if listener < 0:  # That flag came with Linux 5.19.
        listener = libc.syscall(seccomp, _SET_MODE_FILTER, flags, program)
    return _checked(listener)


def _sockets_inside(libc: ctypes.CDLL, info: int) -> list[int]:
    """Whoever made a user namespace may enter it with every capability, so port 53 can be had."""
    os.close(int(sys.argv[4]))
    said = b""
    while b"}" not in said:
        if not (more := os.read(info, 4096)):
            os._exit(0)  # Bubblewrap has failed, and says why.
        said += more
    pid = int(said.partition(b'"child-pid":')[2].replace(b",", b" ").split()[0])
    try:
        network = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
    except (FileNotFoundError, ProcessLookupError):
        os._exit(0)
    libc.setns(libc.ioctl(network, _NS_GET_USERNS), 0)  # Root may be in it already.
    _checked(libc.setns(network, 0))
    names = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
    names.bind(("", 53))
    try:
        door = _socket.socket(_socket.AF_INET6)
        door.setsockopt(_socket.IPPROTO_IPV6, _socket.IPV6_V6ONLY, 0)
    except OSError:  # A kernel without IPv6.
        door = _socket.socket(_socket.AF_INET)
    door.bind(("", 0))
    door.listen()
    return [names.detach(), door.detach()]


def _look_online() -> None:
    """Add a link that leads nowhere. With only loopback, a browser tells pages that it is offline,
    and getaddrinfo() finds nothing for a program that passes AI_ADDRCONFIG. See rtnetlink(7)."""
    kernel = _socket.socket(_socket.AF_NETLINK, _socket.SOCK_RAW)

    def field(kind: int, value: bytes) -> bytes:
        return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)

    def request(kind: int, body: bytes) -> None:
        kernel.send(struct.pack("IHH8x", 16 + len(body), kind, _REQUEST_CREATE) + body)

    def link(index: int, up: int) -> bytes:
        return struct.pack("4xiII", index, up, up)

    def address(family: int, text: str, index: int) -> None:
        packed = _socket.inet_pton(family, text)
        head = struct.pack("4BI", family, 8 * len(packed), _NO_DAD, 0, index)
        request(_NEW_ADDRESS, head + field(_IFA_LOCAL, packed))

    # Otherwise an address appears on the link a second later, and a browser drops its requests.
    if os.access(_NO_IPV6, os.F_OK):
        os.write(os.open(_NO_IPV6, os.O_WRONLY), b"1")
    pair = field(_INFO_KIND, b"veth") + field(_INFO_DATA, field(_VETH_PEER, link(1001, 0)))
    request(_NEW_LINK, link(1000, 1) + field(_LINK_INFO, pair))
    request(_NEW_LINK, link(1001, 1))
    address(_socket.AF_INET, "192.0.2.2", 1000)  # Both are reserved for examples.
    address(_socket.AF_INET6, "2001:db8::2", 1)


def _send(channel: _socket.socket, descriptors: list[int]) -> None:
    packed = struct.pack(f"{len(descriptors)}i", *descriptors)
    channel.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, packed)])


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


if __name__ == "__main__":
    try:
        main()
    except OSError as error:  # With bubblewrap's prefix, by which a failed sandbox is known.
        sys.exit(f"bwrap: its list of hosts cannot be applied on this system: {error}")
