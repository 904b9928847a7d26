"""Baton: an LLM server whose requests can change workers at any token.

Every worker and command passes through this file, so its names are imported on first use.
`__init__.pyi` has them for type checkers.
"""

from importlib import import_module

_EXPORTS = {
    "llm.llm": "LLM AsyncLLM",
    "llm.outputs": (
        "CompletionOutput EmbeddingOutput EmbeddingRequestOutput Logprob RequestOutput "
        "ClassificationOutput ClassificationRequestOutput ScoringOutput ScoringRequestOutput"
    ),
    "llm.params": (
        "LoRARequest PoolingParams RequestOutputKind SamplingParams StructuredOutputsParams"
    ),
    "client.sdk": "resumable",
    "errors": "RequestError SetupError",
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'baton' has no attribute {name!r}")
    return getattr(import_module(f"baton.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
