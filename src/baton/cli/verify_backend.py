"""For `baton verify`: refuses a back end that promises no bits, and makes room on the GPUs."""

import math
import os

from baton.cluster.host.devices import find_devices
from baton.errors import SetupError
from baton.models.config import read_config
from baton.models.hub import find_small_files
from baton.protocol.workers import BackendName
from baton.verify.faults import MOST_WORKERS

_PROMISE = "baton verify compares answers bit for bit, which the torch back end promises only"


def backend_flags(backend: BackendName, model: str, revision: str | None) -> list[str]:
    """The flags that a server needs to go through every fault on this back end."""
    if backend == "native":
        return []
    devices = find_devices(os.environ)
    if devices.platform != "cuda":
        raise SetupError(f"{_PROMISE} on an NVIDIA GPU, and none is visible")
    if read_config(find_small_files(model, revision)).transformers_model:
        raise SetupError(f"{_PROMISE} for Baton's own families, and {model} runs on transformers")
    return [f"--workers-per-gpu={math.ceil(MOST_WORKERS / len(devices.names))}"]
