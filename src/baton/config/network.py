"""Chooses the addresses to listen on, and the token that guards the control and data ports."""

import contextlib
import ipaddress
import os
import secrets
import socket
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil

from baton.addresses import (
    ANY_IPV4,
    ANY_IPV6,
    address_towards,
    family_of,
    is_loopback,
    open_listener,
    resolve,
)
from baton.config.settings import Settings
from baton.errors import SetupError

_LOOPBACK = "127.0.0.1"


class Network(NamedTuple):
    token: str
    bind: str = _LOOPBACK
    advertise: str = _LOOPBACK
    ipv6: bool = False  # whether other hosts reach `advertise` over IPv6


def listen(host: str, port: int, *, shared: bool = False) -> socket.socket:
    """Opens the HTTP port. If `shared`, the kernel balances it among one user's processes."""
    try:
        return open_listener(host, port, reuse_port=shared)
    except OSError as error:
        raise SetupError(f"cannot listen on {host} port {port}: {error.strerror}") from error


def choose_network(settings: Settings) -> Network:
    url, token = settings.join or settings.cluster, settings.cluster_token
    everywhere = settings.host in (ANY_IPV4, ANY_IPV6) and not settings.join
    if settings.launcher == "ray" and not (token or url):
        token = secrets.token_hex(16)  # Ray sends it to other hosts, so never the stored token
        if not settings.advertise_host:
            return Network(token)
    if not (token or url or settings.advertise_host):
        token = _stored_token(settings.cache_dir)
        return Network(token, "::1", "::1", ipv6=True) if settings.host == "::1" else Network(token)
    host = settings.advertise_host
    if url and not host:  # the URL's host name may not resolve until its server has started
        host = address_towards(urlsplit(url).hostname or "") or _main_address()
    if not host or (is_loopback(host) and token and not (settings.advertise_host or settings.join)):
        host = _main_address() if everywhere else settings.host
    address = resolve(host)
    if not token:
        if not is_loopback(host):
            raise SetupError(
                f"other hosts would reach this one at {host}, which needs a cluster token: give "
                "every host the same --cluster-token, or set BATON_CLUSTER_TOKEN"
            )
        token, everywhere = _stored_token(settings.cache_dir), False
    elif host not in ("localhost", address) and is_loopback(host):
        everywhere, address = True, None  # a host's name often resolves to loopback only locally
    ipv6 = ":" in (address or _main_address())
    wildcard = ANY_IPV6 if ipv6 or settings.host == ANY_IPV6 else ANY_IPV4
    own = None if everywhere else own_address(host)
    return Network(token, own or wildcard, host, ipv6)


def _main_address() -> str:
    """This host's address. Prefers an interface with a default route, and then IPv4."""
    routed = _default_routes()
    found = [
        ((each.family, name) not in routed, each.family == socket.AF_INET6, each.address)
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family in (socket.AF_INET, socket.AF_INET6) and _is_for_other_hosts(each.address)
    ]
    return min(found, key=lambda each: each[:2])[2] if found else _LOOPBACK


def _is_for_other_hosts(text: str) -> bool:
    address = ipaddress.ip_address(text)
    return not (address.is_loopback or (address.version == 6 and address.is_link_local))


def _default_routes() -> set[tuple[socket.AddressFamily, str]]:
    """The address family and interface of each default route."""
    routes = set()
    with contextlib.suppress(OSError):
        for name, target, *_ in map(str.split, Path("/proc/net/route").read_text().splitlines()):
            if target == "00000000":
                routes.add((socket.AF_INET, name))
        for row in map(str.split, Path("/proc/net/ipv6_route").read_text().splitlines()):
            if row[1] == "00":  # the length of the target's prefix
                routes.add((socket.AF_INET6, row[-1]))
    return routes


def own_address(host: str) -> str | None:
    """The address of `host` if this machine can bind it. None if it cannot, as behind NAT."""
    with contextlib.suppress(OSError, UnicodeError), socket.socket(family_of(host)) as probe:
        probe.bind((host, 0))
        return str(probe.getsockname()[0])
    return None


def _stored_token(cache_dir: Path) -> str:
    """A token in a file that only this user can read, so that none need be given on loopback."""
    path, token = cache_dir / "cluster-token", secrets.token_hex(16)
    draft = path.with_name(f"cluster-token.{secrets.token_hex(8)}")
    with contextlib.suppress(OSError, UnicodeError):
        if not path.exists():
            cache_dir.mkdir(parents=True, exist_ok=True)
            draft.touch(0o600)
            draft.write_text(token)
            with contextlib.suppress(OSError):  # another process was first
                os.link(draft, path)
            draft.unlink()
        if path.stat().st_uid == os.getuid():
            return path.read_text().strip() or token
    return token
