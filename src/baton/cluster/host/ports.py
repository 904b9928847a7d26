"""Reserves ports for a child process that will take a while to bind them."""

import contextlib
import random
import socket

from baton.errors import SetupError

# Below the kernel's ephemeral ports.
_FIRST, _LAST = 20000, 32000
_TRIES = 200


def reserve(count: int, held: contextlib.ExitStack) -> int:
    """Reserves `count` ports in a row until `held` closes, and returns the first."""
    for _ in range(_TRIES):
        first = random.randrange(_FIRST, _LAST - count)
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
            for port in range(first, first + count):
                holder = stack.enter_context(socket.socket())
                holder.bind(("", port))
                # Lets the child bind too. Set last, so that the bind above fails on a used port.
                holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            held.enter_context(stack.pop_all())
            return first
    raise SetupError(f"there are no {count} free ports in a row from {_FIRST} to {_LAST}")


def reserve_within(ports: tuple[int, int], count: int, held: contextlib.ExitStack) -> int:
    """Like `reserve`, but from the range of --data-ports.

    The range may have no port to spare, so a port in TIME_WAIT must count as free. The bind in
    `reserve` would refuse it, so here an abstract Unix socket named after the port marks it taken.
    """
    for first in range(ports[0], ports[1] - count + 2):
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
            for port in range(first, first + count):
                stack.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0baton-port-{port}")
                socket.create_server(("", port)).close()
            held.enter_context(stack.pop_all())
            return first
    raise SetupError(
        f"--data-ports {ports[0]}-{ports[1]} has no {count} free port(s) in a row; "
        "give a wider range"
    )
