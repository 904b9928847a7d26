"""Reads what is piped to a command, without hanging on a stdin that nobody writes to."""

import contextlib
import os
import select
import stat
import sys
from pathlib import Path

from baton.errors import SetupError

_MAX_BYTES = 16 << 20
_WAIT_SECONDS = 3


def read_piped() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    if not _is_in_pipeline() and not select.select([sys.stdin], [], [], _WAIT_SECONDS)[0]:
        print(
            f"baton: nothing came on stdin in {_WAIT_SECONDS} s, so it is not read; "
            "`< /dev/null` skips this wait",
            file=sys.stderr,
        )
        return ""
    try:
        data = sys.stdin.buffer.read(_MAX_BYTES + 1)
    except OSError:  # nohup leaves a stdin that cannot be read
        return ""
    if len(data) > _MAX_BYTES:
        raise SetupError(f"the piped input is larger than {_MAX_BYTES >> 20} MiB")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise SetupError(f"the piped input is not UTF-8 text, at byte {error.start}") from None


def _is_in_pipeline() -> bool:
    """Whether stdin comes from a shell's `|`. Such a writer is waited for, however slow it is.

    A shell keeps neither end of such a pipe. A parent that passes on its own stdin, or that opened
    a pipe and may never write to it, still holds an end.
    """
    ours = os.fstat(sys.stdin.fileno())
    if not stat.S_ISFIFO(ours.st_mode):
        return False
    with contextlib.suppress(OSError):  # the parent may be another user's, as sshd is
        held = Path(f"/proc/{os.getppid()}/fd").iterdir()
        return not any(os.path.samestat(ours, each.stat()) for each in held)
    return False
