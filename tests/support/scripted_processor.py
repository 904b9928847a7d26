"""The media processor's process, with a processor that does what each file tells it."""

import asyncio
import itertools
import os
import time

from baton.errors import RequestError, SetupError
from baton.media.processor.main import serve
from baton.media.processor.messages import Ready
from baton.protocol.media import Item, Stretch

_calls = itertools.count()


def prepare(kind, data, key, detail, options):
    match data[:20].split():
        case [b"crash"]:
            os._exit(3)
        case [b"sleep", seconds, *_]:
            time.sleep(float(seconds))
        case [b"refuse"]:
            raise RequestError("it is not a picture")
        case [b"raise"]:
            raise KeyError("odd")
    return Item(key, f"{os.getpid()} {next(_calls)}", 0, (Stretch(1),), data)


def load(setup):
    if setup.folder == "broken":
        raise SetupError("the folder is broken")
    return Ready({"image": "<image>"}, ()), prepare


if __name__ == "__main__":
    asyncio.run(serve(load))
