"""The values of --tool-call-parser and --reasoning-parser.

They are kept apart from `baton.text`, so that the command line starts without loading a tokeniser.
"""

from typing import Literal

CallFormat = Literal["auto", "hermes", "llama3_json", "mistral", "granite", "pythonic"]
ReasoningFormat = Literal["auto", "think", "none"]

# vLLM's other names. Each is for a family whose format Baton finds by itself, so each means `auto`.
VLLM_TOOL_PARSERS = (
    *("apertus", "cohere_command3", "cohere_command4", "deepseek_v3", "deepseek_v31"),
    *("deepseek_v32", "deepseek_v4", "ernie45", "functiongemma", "gemma4", "gigachat3", "glm45"),
    *("glm47", "granite-20b-fc", "granite4", "hunyuan_a13b", "hy_v3", "internlm", "jamba"),
    *("kimi_k2", "kimi_k3", "lfm2", "longcat", "mimo", "minicpm5", "minimax", "minimax_m2"),
    *("minimax_m3", "olmo3", "openai", "phi4_mini_json", "poolside_v1", "qwen3_coder"),
    *("qwen3_xml", "seed_oss", "step3", "step3p5", "xlam", "inkling", "solar_open2"),
)
VLLM_REASONING_PARSERS = (
    *("cohere_command3", "cohere_command4", "deepseek_v3", "deepseek_v4", "ernie45", "gemma4"),
    *("glm45", "glm47", "granite", "holo2", "hunyuan_a13b", "hy_v3", "kimi_k2", "kimi_k3", "mimo"),
    *("minimax_m2", "minimax_m2_append_think", "minimax_m3", "mistral", "nemotron_v3", "olmo3"),
    *("openai_gptoss", "poolside_v1", "seed_oss", "step3", "step3p5", "inkling", "solar_open2"),
)
