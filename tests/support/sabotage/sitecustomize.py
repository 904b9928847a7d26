"""On PYTHONPATH, this makes worker processes misbehave as the files in $FAULTS tell them to.

With $DRAFTS, their drafts are those of forced_drafts.py.
The frontend sees 2 GB free (4 with encoders), and waits less between tries at a replacement.
"""

import os
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace


def sabotage(folder):
    if (folder / "stillborn").exists():
        os._exit(3)

    from baton.engine import speculator
    from baton.engine.engine import Engine
    from baton.engine.scheduler import Scheduler
    from baton.transfer import transports
    from baton.worker.encoder import Encoder
    from baton.worker.worker import Worker

    if (address := folder / "address").exists():
        transports.secrets = SimpleNamespace(token_hex=lambda _: address.read_text())

    plan, fetched, build = Scheduler.plan, Engine.fetched, Worker.__init__

    def held_at():
        try:
            return int((folder / "hold").read_text())
        except FileNotFoundError:
            return sys.maxsize

    def held_room(seq, room=speculator.room_for_drafts):
        return max(0, min(room(seq), held_at() + seq.prompt_length - len(seq.tokens) - 1))

    def held_plan(*arguments):
        tokens = held_at()
        chunks = plan(*arguments).items()
        return {s: c for s, c in chunks if c.position + 1 - s.prompt_length < tokens}

    def noted_fetch(*arguments):
        fetched(*arguments)
        (folder / "fetched").touch()

    def faulty_build(self, *arguments):
        build(self, *arguments)
        if self.backend is None:
            return
        run = self.backend.submit

        def faulty_run(batch):
            if (folder / f"stick-{os.getpid()}").exists():
                time.sleep(3600)
            if any(list(chunk.tokens[:3]) == [13, 13, 13] for chunk in batch.chunks):
                time.sleep(0.05)  # part of the way through the step
                os.kill(os.getpid(), signal.SIGKILL)
            return run(batch)

        self.backend.submit = faulty_run

    def held_tile(self, task, tile, encode=Encoder._encode):
        while tile and (folder / "hold-tiles").exists():
            (folder / "encoding").touch()
            self._check()
            time.sleep(0.01)
        encode(self, task, tile)

    Encoder._encode, speculator.room_for_drafts = held_tile, held_room
    Scheduler.plan, Engine.fetched, Worker.__init__ = held_plan, noted_fetch, faulty_build


if "baton.worker.main" in sys.orig_argv:
    if "FAULTS" in os.environ:
        sabotage(Path(os.environ["FAULTS"]))
    if "DRAFTS" in os.environ:
        from forced_drafts import force_drafts

        force_drafts(Path(os.environ["DRAFTS"]))
elif "serve" in sys.orig_argv and "FAULTS" in os.environ:
    from baton.cluster.host import topology as host
    from baton.cluster.launch import supervisor

    host.free_memory = lambda: (4 if "--encode" in sys.orig_argv else 2) << 30
    supervisor._RETRY_SECONDS = tuple(seconds / 20 for seconds in supervisor._RETRY_SECONDS)
