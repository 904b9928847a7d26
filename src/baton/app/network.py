"""Where the control and data ports listen, and the token that they ask for."""

import contextlib
import ipaddress
import os
import secrets
import socket
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil

from baton.app.settings import Settings
from baton.protocol.errors import SetupError
from baton.protocol.joining import ANY_HOST

_LOOPBACK = "127.0.0.1"


class Network(NamedTuple):
    token: str
    bind: str = _LOOPBACK
    advertise: str = _LOOPBACK


def choose_network(settings: Settings) -> Network:
    url, token = settings.join or settings.cluster, settings.cluster_token
    everywhere = settings.host in (ANY_HOST, "::") and not settings.join
    if settings.launcher == "ray" and not (token or url):
        token = secrets.token_hex(16)  # it goes to other hosts, so it is not the user's lasting one
        if not settings.advertise_host:
            return Network(token)
    if not (token or url or settings.advertise_host):
        return Network(_own_token(settings.cache_dir))
    host = settings.advertise_host or (url and address_towards(urlsplit(url).hostname or ""))
    if not host or (is_loopback(host) and token and not (settings.advertise_host or settings.join)):
        host = (
            _main_address() if everywhere else _LOOPBACK if ":" in settings.host else settings.host
        )
    if not token:
        if not is_loopback(host):
            raise SetupError(
                f"other hosts would reach this one at {host}, which needs a cluster token: give "
                "every host the same --cluster-token, or set BATON_CLUSTER_TOKEN"
            )
        token, everywhere = _own_token(settings.cache_dir), False
    elif host != "localhost" and not host[0].isdigit() and is_loopback(host):
        everywhere = True  # a host's own name is often loopback to itself alone
    own = None if everywhere else own_address(host)
    return Network(token, own or ANY_HOST, host)


def is_loopback(host: str) -> bool:
    with contextlib.suppress(OSError, UnicodeError):
        return ipaddress.ip_address(socket.gethostbyname(host)).is_loopback
    return False


def address_towards(host: str) -> str:
    """The address that a connection to `host` would come from. Nothing is sent."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe, contextlib.suppress(OSError, UnicodeError):
        probe.connect((host, 9))
        return str(probe.getsockname()[0])
    return _main_address()  # its name may not exist until it has started


def _main_address() -> str:
    """That of the interface with the default route, or else of the first."""
    found = {
        name: each.address
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == socket.AF_INET and not is_loopback(each.address)
    }
    with contextlib.suppress(OSError):
        for name, target, *_ in map(str.split, Path("/proc/net/route").read_text().splitlines()):
            if target == "00000000" and name in found:
                return found[name]
    return next(iter(found.values()), _LOOPBACK)


def own_address(host: str) -> str | None:
    """None if it is not this machine's, as behind NAT."""
    with socket.socket() as probe, contextlib.suppress(OSError, UnicodeError):
        probe.bind((host, 0))
        return str(probe.getsockname()[0])
    return None


def _own_token(cache_dir: Path) -> str:
    """One that only this user can read, so that on loopback none has to be given."""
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
