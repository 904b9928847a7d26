"""Decides whether a model's optional tower is used. If it is not, the model still serves text.

Each function returns the reason why it cannot be, which ends the error that a picture gets.
"""

from pathlib import Path

from baton.config.settings import Settings
from baton.errors import SetupError
from baton.extras import require_extra
from baton.models.checkpoint import open_checkpoint
from baton.models.hub import has_processor


def refusal_from_setup(settings: Settings, folder: Path) -> str | None:
    """Needs only the model's small files."""
    if settings.language_model_only:
        return "--language-model-only has turned off the model's vision tower"
    if not has_processor(folder):
        return "the model's folder has no preprocessor_config.json, which its vision tower needs"
    try:
        require_extra("multimodal", "the model's vision tower")
    except SetupError as error:
        return str(error)
    return None


def refusal_from_weights(folder: Path) -> str | None:
    if open_checkpoint(folder).tower_parameters:
        return None
    return "the weights of the model's vision tower are missing from its folder, or quantized"
