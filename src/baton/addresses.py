"""Parses, resolves and listens on addresses, over IPv4 and IPv6.

A name stands for its IPv4 address if it has one, and otherwise for its IPv6 address. Both ends of
a connection follow that rule, so a client connects in the family that the server listens in.
"""

import contextlib
import ipaddress
import socket
from typing import Any

ANY_IPV4, ANY_IPV6 = "0.0.0.0", "::"


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def zmq_endpoint(host: str, port: int, *, ipv6: bool = False) -> str:
    """Brackets mark an IPv6 endpoint, even around a name, so a client needs no look-up first."""
    return f"tcp://[{host}]:{port}" if ipv6 else f"tcp://{join_address(host, port)}"


def addresses_of(host: str) -> list[str]:
    """A host's addresses, IPv4 first. Empty if the name is unknown."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return sorted((str(each[4][0]) for each in found), key=lambda address: ":" in address)


def resolve(host: str) -> str | None:
    return next(iter(addresses_of(host)), None)


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in (resolve(host) or host) else socket.AF_INET


def is_loopback(host: str) -> bool:
    """True also for ::ffff:127.0.0.1, which is how a listener on :: sees IPv4's loopback."""
    address = resolve(host)
    return bool(address and ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback)


def address_towards(host: str) -> str | None:
    """The address that a connection to `host` would come from, if any can. Nothing is sent."""
    for address in addresses_of(host):
        with (
            contextlib.suppress(OSError),
            socket.socket(family_of(address), socket.SOCK_DGRAM) as probe,
        ):
            probe.connect((address, 9))
            return str(probe.getsockname()[0])
    return None


def open_listener(host: str, port: int, **options: Any) -> socket.socket:
    """As `socket.create_server`, in the host's family. On :: it takes IPv4 connections too."""
    both = host == ANY_IPV6 and socket.has_dualstack_ipv6()
    return socket.create_server(
        (host, port), family=family_of(host), dualstack_ipv6=both, **options
    )
