"""Runs transformers' model on one rank. A step is one packed row, with each token's position."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from baton.backends.batch import Chunk, flatten
from baton.backends.torch.kv_cache import KVCache
from baton.backends.torch.rank import Rank
from baton.backends.torch.step import Step, to_device
from baton.models.multimodal import read_fields
from baton.models.rope_fields import gather_rope
from baton.models.transformers import meta_model, weights
from baton.models.weights.safetensors import Safetensors
from baton.protocol.model import ModelConfig
from baton.protocol.page_layout import page_layout

_TRIAL_TOKENS, _TRIAL_SPLIT = 12, 3


class TransformersModel:
    """Implements `Network`. The nth call of attention in a step uses layer n of the KV cache."""

    is_capturable = False  # transformers' code may read tensors on the host
    _cache: KVCache
    _pooled: Tensor

    def __init__(self, folder: Path, config: ModelConfig, rank: Rank) -> None:
        self._config, self._rank = config, rank
        self._step: Step | None = None
        self._layer = 0
        self._windows = {n: group.window for group in config.attention for n in group.layers}
        fields = gather_rope(read_fields(folder), folder / "config.json")
        with meta_model.refusing_errors(folder, fields), meta_model.building():
            # On a GPU, transformers picks a grouped product if the model has one.
            experts = "eager" if rank.device.type == "cpu" else None
            model = meta_model.build(meta_model.text_config(fields), rank.dtype, "eager", experts)
            wrapped = fields["model_type"] in meta_model.WRAPPERS
            weights.load(model, config, Safetensors(folder), rank, wrapped)
        self._model = model
        with meta_model.refusing_errors(folder, fields):
            self._use_paged_attention()

    def forward(self, step: Step, cache: KVCache) -> tuple[Tensor, Tensor]:
        self._step, self._cache, self._layer = step, cache, 0
        ids, positions = step.tokens[None].long(), step.positions[None].long()
        output = self._model(input_ids=ids, position_ids=positions, use_cache=False)
        del self._cache
        return self._pooled, output.logits[0, :, : self._config.vocab]

    def sums_like_one_rank(self) -> bool:
        """Its sums vary with the batch anyway, so slices of any size may serve together."""
        return True

    def _attend(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: None = None,
        scaling: float | None = None,
        softcap: float | None = None,
        **_: Any,
    ) -> Tensor:
        config, rank, layer = self._config, self._rank, self._layer
        self._layer += 1
        rank.beats += 1
        qkv = torch.cat([each[0].transpose(0, 1) for each in (query, key, value)], dim=1)
        *pages, table = self._cache.layers[layer]
        queries = rank.kernels.rotate_and_store(qkv.to(rank.dtype), *pages, self._step, table=table)
        scale = config.head_dim**-0.5 if scaling is None else float(scaling)
        attended: Tensor = rank.kernels.attend(
            queries,
            *pages,
            self._step,
            scale,
            self._windows[layer],
            float(softcap or 0),
            table=table,
        )
        return attended[None].to(query.dtype)

    def _take_pooled(self, decoder: Any, given: Any, output: Any) -> None:
        assert self._step
        self._pooled = output[0][0, self._step.wanted[self._step.pooled]]

    def _keep_scored(self, head: Any, given: tuple[Tensor]) -> Tensor:
        assert self._step
        return given[0][:, self._step.wanted[self._step.scored]]

    @torch.inference_mode()
    def _use_paged_attention(self) -> None:
        """Switches to Baton's attention, and checks the logits against transformers' own.

        This catches unsupported models that the probe did not recognise.
        """
        config, rank, model = self._config, self._rank, self._model
        count = min(_TRIAL_TOKENS, config.max_positions)
        seeded = torch.Generator().manual_seed(0)
        prompt, other = torch.randint(config.vocab, (2, count), generator=seeded).tolist()
        ids = torch.tensor([prompt], device=rank.device)
        plain = (
            model(input_ids=ids, use_cache=False).logits[0, _TRIAL_SPLIT:, : config.vocab].float()
        )

        model.config._attn_implementation = meta_model.PAGED_ATTENTION
        meta_model.set_attention(model, self._attend)
        meta_model.body(model).register_forward_hook(self._take_pooled)
        model.get_output_embeddings().register_forward_pre_hook(self._keep_scored)

        tables = len(page_layout(config).tables)  # each sequence has one page in each
        cache = KVCache(config, rank, 2 * tables, rank.dtype)
        own, others = list(range(tables)), list(range(tables, 2 * tables))
        first = flatten([Chunk(prompt[:_TRIAL_SPLIT], 0, own)], config, [0])
        self.forward(to_device(first, config, rank.device), cache)
        chunks = [Chunk(other, 0, others), Chunk(prompt[_TRIAL_SPLIT:], _TRIAL_SPLIT, own)]
        rest = flatten(chunks, config, [0, count - _TRIAL_SPLIT])
        _, paged = self.forward(to_device(rest, config, rank.device), cache)

        errors = (paged.float() - plain).std(1) / plain.std(1).clamp(min=1e-6)
        # In bf16, rounding alone may send a few tokens to other experts.
        exact = rank.dtype == torch.float32
        error = float(errors.max() if exact else errors.median())
        if not error < (1e-3 if exact else 0.2):
            raise meta_model.Unsupported(
                "a prompt that is computed in two chunks beside another does not get the logits "
                f"of the model's own forward pass (they are off by {error:.1%})"
            )
