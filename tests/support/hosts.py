"""Hosts that are network namespaces, on a bridge in one more. None has a route to anywhere else.

A namespace is held by a `cat` on a pipe from this process, so none can outlive the tests.
"""

import contextlib
import ctypes
import fcntl
import os
import select
import socket
import struct
import subprocess
import tempfile
import threading
import time
from collections import defaultdict, deque
from pathlib import Path

from tests.support.tools import lacking, require

_CLONE_NEWNET = 0x40000000
_TUNSETIFF, _TAP_WITHOUT_HEADER = 0x400454CA, 0x1002
_ETH_P_ALL, _SO_RCVBUFFORCE = 3, 33


class Namespace:
    """It starts with only loopback."""

    def __init__(self):
        # UCX lists devices from /sys, which shows those of the namespace that mounted it.
        script = f"mount -t sysfs sysfs /sys && {require('ip')} link set lo up && echo && exec cat"
        self._keeper = subprocess.Popen(
            [require("unshare"), "--net", "--mount", "sh", "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.pid = self._keeper.pid
        if not self._keeper.stdout.readline():
            self._keeper.communicate()
            lacking("this user may not make network namespaces")
        self.command = [require("nsenter"), f"-t{self.pid}", "--net", "--mount", f"-w{Path.cwd()}"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._keeper.kill()
        self._keeper.communicate()

    def name(self, names):
        """Gives its processes an /etc/hosts of their own, from a dict of address to names."""
        with tempfile.NamedTemporaryFile("w") as file:
            file.write("".join(f"{address} {name}\n" for address, name in names.items()))
            file.flush()
            subprocess.run([*self.command, "mount", "--bind", file.name, "/etc/hosts"], check=True)

    def ip(self, *lines):
        script = "\n".join(lines)
        subprocess.run([*self.command, "ip", "-batch", "-"], input=script, text=True, check=True)

    @contextlib.contextmanager
    def entered(self):
        """Sockets that this thread opens are in it, as are those of the threads that it starts."""

        def enter(file):
            assert ctypes.CDLL(None).setns(file.fileno(), _CLONE_NEWNET) == 0

        with (
            Path("/proc/thread-self/ns/net").open() as home,
            Path(f"/proc/{self.pid}/ns/net").open() as there,
        ):
            enter(there)
            try:
                yield self
            finally:
                enter(home)


class Host(Namespace):
    def __init__(self, switch, number, ipv6):
        super().__init__()
        self.address = f"fd77::{number}" if ipv6 else f"10.77.0.{number}"
        self.mac = f"02:00:00:00:00:{number:02x}"
        self._switch, self._port = switch, f"port{number}"
        switch.ip(
            f"link add {self._port} type veth peer name eth0 address {self.mac} netns {self.pid}",
            f"link set {self._port} master lan up",
        )
        if ipv6:
            self.ip(
                f"address add {self.address}/64 dev eth0 nodad", "address del 127.0.0.1/8 dev lo"
            )
        else:
            self.ip(f"address add {self.address}/24 dev eth0")
        self.ip("link set eth0 up")

    @contextlib.contextmanager
    def cut_off(self):
        """Its packets vanish both ways, and nobody is told."""
        self._switch.ip(f"link set {self._port} nomaster")
        try:
            yield
        finally:
            self._switch.ip(f"link set {self._port} master lan")

    @contextlib.contextmanager
    def delayed(self, seconds):
        """Each way. Many kernels lack netem, so its frames go through a relay between two taps."""
        port, stop = self._port, threading.Event()
        with self._switch.entered():
            taps = [_tap(f"{port}{side}") for side in "ab"]
        seq = threading.Thread(target=_relay, args=[*taps, seconds, stop])
        seq.start()
        try:
            self._switch.ip(
                f"link add {port}lan up type bridge",
                f"link set {port}a master {port}lan up",
                f"link set {port}b master lan up",
                f"link set {port} master {port}lan",
            )
            yield
        finally:
            stop.set()
            seq.join()
            for tap in taps:
                os.close(tap)
            self._switch.ip(f"link set {port} master lan", f"link delete {port}lan")

    @contextlib.contextmanager
    def captured(self):
        """Gives the bytes of each direction of each TCP flow on its link, once it has ended."""
        with self.entered():
            tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_ETH_P_ALL))
        with tap:
            # It is read only at the end.
            tap.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 1 << 28)
            tap.bind(("eth0", _ETH_P_ALL))
            yield (flows := defaultdict(bytearray))
            while select.select([tap], [], [], 0)[0]:
                frame = tap.recv(1 << 17)
                if frame[12:14] == b"\x08\x00" and frame[23] == socket.IPPROTO_TCP:
                    segment = frame[14 + 4 * (frame[14] & 15) :]
                    flows[frame[26:34] + segment[:4]] += segment[4 * (segment[12] >> 4) :]


@contextlib.contextmanager
def hosts(count, *, ipv6=False):
    """With `ipv6` they have no IPv4 address, not even on loopback."""
    with contextlib.ExitStack() as stack:
        switch = stack.enter_context(Namespace())
        switch.ip("link add lan up type bridge")
        made = [stack.enter_context(Host(switch, number + 1, ipv6)) for number in range(count)]
        # With ARP, a host that is cut off would soon be reported as unreachable.
        for host in made:
            host.ip(*(f"neigh add {h.address} lladdr {h.mac} dev eth0" for h in made if h != host))
        yield made


def _tap(name):
    tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TAP_WITHOUT_HEADER))
    return tap


def _relay(one, other, seconds, stop):
    frames = deque()
    while not stop.is_set():
        wait = max(0, frames[0][0] - time.monotonic()) if frames else 0.05
        for tap in select.select([one, other], [], [], wait)[0]:
            sink = other if tap == one else one
            frames.append((time.monotonic() + seconds, sink, os.read(tap, 1 << 16)))
        while frames and frames[0][0] <= time.monotonic():
            with contextlib.suppress(OSError):  # its tap is not up yet
                os.write(*frames.popleft()[1:])
