"""Closes a private scheduler's ports to other hosts, with an nftables table of its own.

OpenPBS and Torque always listen on every address, and trust any peer's privileged port. A rule
in the kernel holds from before the daemons start, and however they are restarted. It is sent
over netlink, since few machines have the program `nft`. In that program's words, it is:

    table inet pbsreset-private-PORT { chain input {
        type filter hook input priority 0;
        iif != lo  tcp dport FIRST-LAST  tcp flags & (syn | ack) == syn  drop
    } }
"""

from __future__ import annotations

import os
import socket
import struct
from collections.abc import Sequence
from contextlib import suppress

# From <linux/netlink.h> and <linux/netfilter/nfnetlink.h>.
_NETLINK_NETFILTER, _NFTABLES = 12, 10
_REQUEST, _ACKNOWLEDGE, _CREATE, _NESTED = 1, 4, 0x400, 0x8000
_BATCH_BEGIN, _BATCH_END = 16, 17
_HEADER = struct.Struct("=IHHII")
# From <linux/netfilter.h> and <linux/netfilter/nf_tables.h>.
_IPV4_AND_IPV6, _INPUT_HOOK, _DROP = 1, 1, 0
_NEW_TABLE, _DELETE_TABLE, _NEW_CHAIN, _NEW_RULE = 0, 2, 3, 6
_VERDICT_REGISTER, _REGISTER = 0, 1
_EQUAL, _NOT_EQUAL, _AT_MOST, _AT_LEAST = 0, 1, 3, 5
_INPUT_INTERFACE, _TRANSPORT_PROTOCOL, _TRANSPORT_HEADER = 4, 16, 2
# Packets from this host come in here, also those that it sends to its own outer address.
_LOOPBACK_INTERFACE = 1
_TCP_PORT_OFFSET, _TCP_FLAGS_OFFSET, _SYN, _ACK = 2, 13, 0x02, 0x10
_CHAIN = "input"
_ANSWER_SECONDS = 30

_Attributes = Sequence[tuple[int, "int | str | bytes | _Attributes"]]
"""Each has its number, which the kernel's header gives for its kind of object, and its value."""


def close_ports(ports: Sequence[int]) -> bool:
    """False if it cannot be done, for want of CAP_NET_ADMIN or of nftables in the kernel."""
    table = _table_name(ports)
    hook = [(1, _INPUT_HOOK), (2, 0)]
    try:
        _commit(
            *_without_table(table),
            (_NEW_TABLE, [(1, table)]),
            (_NEW_CHAIN, [(1, table), (3, _CHAIN), (4, hook), (7, "filter")]),
            (_NEW_RULE, [(1, table), (2, _CHAIN), (4, _rule(ports))]),
        )
    except OSError:
        return False
    return True


def reopen_ports(ports: Sequence[int]) -> None:
    """Where it fails, there is no table, or a harmless one that the ports' next user replaces."""
    with suppress(OSError):
        _commit(*_without_table(_table_name(ports)))


def _table_name(ports: Sequence[int]) -> str:
    return f"pbsreset-private-{ports[0]}"


def _without_table(table: str) -> list[tuple[int, _Attributes]]:
    """Create it first, since to delete a table that is not there is an error."""
    return [(_NEW_TABLE, [(1, table)]), (_DELETE_TABLE, [(1, table)])]


def _rule(ports: Sequence[int]) -> _Attributes:
    def load_meta(key: int) -> _Attributes:
        return [(1, "meta"), (2, [(1, _REGISTER), (2, key)])]

    def load_tcp(offset: int, length: int) -> _Attributes:
        where = [(1, _REGISTER), (2, _TRANSPORT_HEADER), (3, offset), (4, length)]
        return [(1, "payload"), (2, where)]

    def keep_bits(mask: int) -> _Attributes:
        operands: _Attributes = [(4, [(1, bytes([mask]))]), (5, [(1, b"\0")])]
        return [(1, "bitwise"), (2, [(1, _REGISTER), (2, _REGISTER), (3, 1), *operands])]

    def require(comparison: int, value: bytes) -> _Attributes:
        return [(1, "cmp"), (2, [(1, _REGISTER), (2, comparison), (3, [(1, value)])])]

    drop: _Attributes = [(1, "immediate"), (2, [(1, _VERDICT_REGISTER), (2, [(2, [(1, _DROP)])])])]
    expressions = [
        load_meta(_INPUT_INTERFACE),
        require(_NOT_EQUAL, struct.pack("=I", _LOOPBACK_INTERFACE)),
        load_meta(_TRANSPORT_PROTOCOL),
        require(_EQUAL, bytes([socket.IPPROTO_TCP])),
        load_tcp(_TCP_PORT_OFFSET, 2),
        require(_AT_LEAST, struct.pack("!H", ports[0])),
        require(_AT_MOST, struct.pack("!H", ports[-1])),
        # Drop only new connections: another program may have been given one of these ports for
        # a connection that it has opened itself.
        load_tcp(_TCP_FLAGS_OFFSET, 1),
        keep_bits(_SYN | _ACK),
        require(_EQUAL, bytes([_SYN])),
        drop,
    ]
    return [(1, expression) for expression in expressions]


def _encoded(attributes: _Attributes) -> bytes:
    parts = []
    for number, value in attributes:
        if isinstance(value, int):
            content = struct.pack("!I", value)
        elif isinstance(value, str):
            content = value.encode() + b"\0"
        elif isinstance(value, bytes):
            content = value
        else:
            number, content = number | _NESTED, _encoded(value)
        padding = bytes(-len(content) % 4)
        parts.append(struct.pack("=HH", 4 + len(content), number) + content + padding)
    return b"".join(parts)


def _message(kind: int, flags: int, family: int, subsystem: int, content: bytes = b"") -> bytes:
    body = struct.pack("!BBH", family, 0, subsystem) + content
    return _HEADER.pack(_HEADER.size + len(body), kind, _REQUEST | flags, 0, 0) + body


def _commit(*changes: tuple[int, _Attributes]) -> None:
    """The kernel makes all of the changes, or none."""
    batch = [_message(_BATCH_BEGIN, 0, socket.AF_UNSPEC, _NFTABLES)]
    for kind, attributes in changes:
        flags = _ACKNOWLEDGE | (0 if kind == _DELETE_TABLE else _CREATE)
        batch.append(
            _message(_NFTABLES << 8 | kind, flags, _IPV4_AND_IPV6, 0, _encoded(attributes))
        )
    batch.append(_message(_BATCH_END, 0, socket.AF_UNSPEC, _NFTABLES))
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER) as kernel:
        kernel.settimeout(_ANSWER_SECONDS)
        kernel.send(b"".join(batch))
        for _ in changes:
            (error,) = struct.unpack_from("=i", kernel.recv(1 << 16), _HEADER.size)
            if error:
                raise OSError(-error, f"cannot change the firewall: {os.strerror(-error)}")
