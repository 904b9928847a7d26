"""Guards a local model folder that vLLM's servers read directly, without a snapshot."""

from pathlib import Path

from baton.errors import SetupError
from baton.models.hub import folder_stamp


def check_unchanged(folder: str, stamp: str) -> None:
    """Raises if the folder no longer has this `folder_stamp`. An empty stamp is not checked."""
    if stamp and stamp != folder_stamp(Path(folder)):
        raise SetupError(
            f"{folder} has changed since the server started; "
            "restart the server to serve the new model"
        )
