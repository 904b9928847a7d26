"""What the benchmarks that start their own server share."""

import contextlib
import statistics
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence


@contextlib.contextmanager
def serving(*arguments: str) -> Iterator[str]:
    """Runs `baton serve` on a free port, and gives its URL."""
    command = [sys.executable, "-m", "baton", "serve", *arguments, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            log = ""
            for line in server.stderr:
                if " serving " in line and "http://" in line:
                    threading.Thread(target=server.stderr.read, daemon=True).start()
                    yield line.split()[-1]
                    return
                log += line
            sys.exit(f"baton serve did not start:\n{log}")
        finally:
            server.terminate()


def summarise_ratios(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """The median and the range of the ratios, round by round."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
