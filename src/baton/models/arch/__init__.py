"""The architectures that Baton computes itself. Each has one file here and one line below."""

import pkgutil
from typing import cast

from baton.models.arch.base import Architecture

# By the `model_type` in config.json.
ARCHITECTURES = {
    "bert": "baton.models.arch.bert:Bert",
    "gemma3": "baton.models.arch.gemma3:Gemma3",
    "gemma3_text": "baton.models.arch.gemma3:Gemma3",
    "gemma4": "baton.models.arch.gemma4:Gemma4",
    "gemma4_text": "baton.models.arch.gemma4:Gemma4",
    "gemma4_unified": "baton.models.arch.gemma4:Gemma4Unified",
    "gemma4_unified_text": "baton.models.arch.gemma4:Gemma4Unified",
    "gpt_oss": "baton.models.arch.gpt_oss:GptOss",
    "granite": "baton.models.arch.granite:Granite",
    "granitemoe": "baton.models.arch.granite:GraniteMoe",
    "granitemoehybrid": "baton.models.arch.granite:GraniteMoeHybrid",
    "llama": "baton.models.arch.llama:Llama",
    "mistral": "baton.models.arch.mistral:Mistral",
    "mixtral": "baton.models.arch.mixtral:Mixtral",
    "modernbert": "baton.models.arch.modernbert:ModernBert",
    "qwen2": "baton.models.arch.qwen2:Qwen2",
    "qwen3": "baton.models.arch.qwen3:Qwen3",
    "qwen3_moe": "baton.models.arch.qwen3_moe:Qwen3Moe",
    "qwen3_next": "baton.models.arch.qwen3_next:Qwen3Next",
    "qwen3_5": "baton.models.arch.qwen3_5:Qwen3_5",
    "qwen3_5_text": "baton.models.arch.qwen3_5:Qwen3_5",
    "qwen3_5_moe": "baton.models.arch.qwen3_5_moe:Qwen3_5Moe",
    "qwen3_5_moe_text": "baton.models.arch.qwen3_5_moe:Qwen3_5Moe",
    "qwen2_vl_text": "baton.models.arch.qwen2_vl:Qwen2VL",
    "qwen2_5_vl_text": "baton.models.arch.qwen2_vl:Qwen2VL",
    "qwen3_vl_text": "baton.models.arch.qwen3_vl:Qwen3VL",
    "roberta": "baton.models.arch.bert:Roberta",
    "xlm-roberta": "baton.models.arch.bert:XLMRoberta",
}


def find_architecture(model_type: str) -> type[Architecture]:
    return cast(type[Architecture], pkgutil.resolve_name(ARCHITECTURES[model_type]))
