"""Reads how a model's folder turns hidden states into an embedding, or a classifier's scores.

The rules are sentence-transformers'. pooling_head.py computes what is described here.
"""

from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from baton.errors import SetupError
from baton.model_files import Count, convert, read_loose_json
from baton.models.arch.bidirectional import is_classifier
from baton.models.checkpoint import bidirectional_of
from baton.models.head_layers import HeadLayer, Normalize
from baton.models.pooling_modules import MODULES, Modules, read_modules, torch_class
from baton.protocol.defaults import STANDARD_PROMPTS, Pooling, ScoreActivation

# The Transformer module's settings. Early versions named the file after the architecture.
_TRANSFORMER = [f"sentence_{name}_config.json" for name in ("bert", "roberta", "xlm-roberta")]
_SETTINGS = "config_sentence_transformers.json"
POOLING_FILES = [MODULES, *_TRANSFORMER, _SETTINGS]

_HARMLESS_TOKENIZER_ARGUMENTS = ("padding_side", "trust_remote_code", "use_fast")
_SCORE_ACTIVATIONS: dict[str, ScoreActivation] = {
    "Identity": "identity",
    "Sigmoid": "sigmoid",
    "Softmax": "softmax",
}


class _Transformer(Struct):
    """sentence_bert_config.json."""

    max_seq_length: Count | None = None
    do_lower_case: bool | None = None
    modality_config: dict[str, Any] | None = None
    processing_kwargs: dict[str, Any] | None = None
    processor_kwargs: dict[str, Any] | None = None
    tokenizer_args: dict[str, Any] | None = None  # the older name of `processor_kwargs`
    config_kwargs: dict[str, Any] | None = None  # overrides of config.json
    config_args: dict[str, Any] | None = None  # their older name
    query_length: int | None = None
    document_length: int | None = None


class _Settings(Struct):
    """config_sentence_transformers.json."""

    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: Count | None = None
    activation_fn: str | None = None  # a CrossEncoder's


class _Classifier(Struct):
    """The fields of config.json that describe a classifier's output."""

    id2label: dict[str, str | int] | None = None
    num_labels: Annotated[int, Meta(gt=0, le=1 << 20)] = 2
    problem_type: str | None = None
    # Where older versions of sentence-transformers saved a CrossEncoder's activation.
    sentence_transformers: _Settings | None = None
    sbert_ce_default_activation_function: str | None = None


def read_pooling(folder: Path) -> Pooling:
    """A bad file only makes Baton refuse embeddings, since the model may still generate."""
    try:
        return describe_pooling(folder)[0]
    except SetupError as error:
        return Pooling(refusal=str(error).replace(f"{folder}/", ""))


def describe_pooling(folder: Path) -> tuple[Pooling, list[HeadLayer]]:
    """Also gives the layers that follow the pooling. It raises SetupError, and reads no weights."""
    path = folder / "config.json"
    model = _optional(path)
    architecture = bidirectional_of(model)
    if not architecture and model.get("is_causal") is False:
        raise SetupError("the model uses bidirectional attention (is_causal is false)")
    modules = read_modules(folder, has_classifier=bool(architecture) and is_classifier(model))
    if not (modules or architecture):
        return Pooling(), []
    if "AutoModel" in (model.get("auto_map") or ()):
        raise SetupError("the model embeds with code of its own (auto_map), which is not run")
    if not modules and architecture and is_classifier(model):
        output = convert(model, _Classifier, path)
        labels = len(output.id2label or ()) or output.num_labels
        mode, layers = convert(model, architecture, path).classifier(labels)
        modules = Modules(mode, layers=layers, gives_scores=True)
    modules = modules or Modules("mean")
    if modules.gives_scores and not architecture:
        raise SetupError("the model is a causal CrossEncoder; Baton scores with bidirectional ones")

    settings = convert(_optional(folder / _SETTINGS), _Settings, folder / _SETTINGS)
    prompts = {name: text or "" for name, text in (settings.prompts or {}).items()}
    if (default := settings.default_prompt_name) and default not in STANDARD_PROMPTS | prompts:
        raise SetupError(f"{_SETTINGS} has the default_prompt_name {default!r}, but no such prompt")
    transformer = _read_transformer(folder)
    pooling = Pooling(
        modules.mode,
        normalize=modules.normalize,
        prompts=prompts,
        default_prompt=default or "",
        include_prompt=modules.include_prompt,
        max_length=_max_length(folder, transformer),
        dimensions=settings.truncate_dim,
        width=_width(modules.layers, model),
        has_head=bool(modules.layers),
        declared=True,
        lower_case=bool(transformer.do_lower_case),
    )
    if modules.gives_scores:
        pooling = _with_scores(pooling, convert(model, _Classifier, path), settings)
    return pooling, modules.layers


def _width(layers: list[HeadLayer], model: dict[str, Any]) -> int:
    """The last layer's, or 0 if there is none. Raises unless each layer fits the one before."""
    if not layers:
        return 0
    width = (model.get("text_config") or model).get("hidden_size")
    for layer in layers:
        if not isinstance(layer, Normalize):
            if width not in (None, layer.inputs):
                raise SetupError(
                    f"{layer.folder} takes {layer.inputs} values, but is given {width}"
                )
            width = layer.outputs
    return width or 0


def _with_scores(pooling: Pooling, output: _Classifier, settings: _Settings) -> Pooling:
    names = output.id2label or {}
    labels = tuple(str(names.get(str(i), f"LABEL_{i}")) for i in range(pooling.width))
    older = output.sentence_transformers or _Settings()
    named = settings.activation_fn or older.activation_fn
    activation: ScoreActivation
    if named := named or output.sbert_ce_default_activation_function:
        if torch_class(named) not in _SCORE_ACTIVATIONS:
            known = ", ".join(_SCORE_ACTIVATIONS)
            raise SetupError(f"the model's activation_fn {named} is not supported ({known} are)")
        activation = _SCORE_ACTIVATIONS[torch_class(named)]
    elif output.problem_type == "regression":
        activation = "identity"
    elif output.problem_type == "multi_label_classification" or len(labels) == 1:
        activation = "sigmoid"
    else:
        activation = "softmax"
    return replace(pooling, task="classify", labels=labels, activation=activation)


def _read_transformer(folder: Path) -> _Transformer:
    """Refuses settings that would change the model, or tokenise a text differently from Baton."""
    name = next((name for name in _TRANSFORMER if (folder / name).exists()), _TRANSFORMER[0])
    settings = convert(_optional(folder / name), _Transformer, folder / name)
    arguments = (settings.tokenizer_args or {}) | (settings.processor_kwargs or {})
    unsupported = {
        "the message modality": "message" in (settings.modality_config or ()),
        "processing_kwargs": settings.processing_kwargs,
        "query_length": settings.query_length,
        "document_length": settings.document_length,
    }
    for field in (settings.config_args or {}) | (settings.config_kwargs or {}):
        unsupported[f"the config's {field}"] = field != "trust_remote_code"
    for argument in arguments:
        unsupported[f"the tokeniser's {argument}"] = argument not in _HARMLESS_TOKENIZER_ARGUMENTS
    for setting, value in unsupported.items():
        if value:
            raise SetupError(f"{name} sets {setting}, which is not supported")
    return settings


def _max_length(folder: Path, settings: _Transformer) -> int | None:
    """Newer versions of the library save `max_seq_length` in the tokeniser's config."""
    length = _optional(folder / "tokenizer_config.json").get("model_max_length")
    is_limit = isinstance(length, int) and 0 < length < 2**31  # "no limit" is saved as 10**30
    return settings.max_seq_length or (length if is_limit else None)


def _optional(path: Path) -> dict[str, Any]:
    return read_loose_json(path) if path.exists() else {}
