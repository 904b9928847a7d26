"""Ports for a process that will take a while to bind them."""

import contextlib
import random
import socket

from baton.errors import SetupError

# Below those that the kernel hands out.
_FIRST, _LAST = 20000, 32000
_TRIES = 200


def reserve(count: int, held: contextlib.ExitStack) -> int:
    """The first of so many in a row. While they are `held`, no other worker can reserve them."""
    for _ in range(_TRIES):
        first = random.randrange(_FIRST, _LAST - count)
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
            for port in range(first, first + count):
                holder = stack.enter_context(socket.socket())
                holder.bind(("", port))
                # Only now, so that the bind above fails if anyone has it. A listener may join.
                holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            held.enter_context(stack.pop_all())
            return first
    raise SetupError(f"there are no {count} free ports in a row from {_FIRST} to {_LAST}")


def reserve_within(ports: tuple[int, int], count: int, held: contextlib.ExitStack) -> int:
    """As `reserve`, from the range of --data-ports.

    The range may have no port to spare, so one whose last connections still linger must do.
    `reserve` would pass that over, so here a local socket with the port's name marks it as taken.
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
