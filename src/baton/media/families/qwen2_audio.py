"""Qwen2-Audio: the Whisper encoder takes 30 s at a time, so longer audio is cut into windows."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import gelu
from transformers import AutoModel
from transformers.models.qwen2_audio.modeling_qwen2_audio import Qwen2AudioMultiModalProjector

from baton.media.decode.audio import read_audio
from baton.media.families.base import BaseFamily, Layout, Prepared
from baton.media.payload import Piece, Tensors
from baton.protocol.media import Modality

MIN_FRAMES = 3  # fewer frames would give no row
REACH = 2  # the convolutions see this many frames past the end of the sound


class Family(BaseFamily):
    marks = r"<\|(AUDIO|audio_bos|audio_eos)\|>"

    @property
    def placeholders(self) -> dict[Modality, str]:
        return {"audio": self.processor.audio_token}

    def audio(self, data: bytes) -> Prepared:
        processor, source = self.processor, self.processor.feature_extractor
        samples = read_audio(data, self.limits, source.sampling_rate)
        texts, pieces = [], []
        for start in range(0, max(len(samples), 1), source.n_samples):
            window = samples[start : start + source.n_samples]
            window = np.pad(window, (0, max(0, MIN_FRAMES * source.hop_length - len(window))))
            made, (text,) = processor._process_audio(
                [window], sampling_rate=source.sampling_rate, return_tensors="pt"
            )
            frames = made["feature_attention_mask"].sum()
            features = made["input_features"][0, :, : frames + REACH]
            rows = text.count(processor.audio_token)
            texts.append(text)
            pieces.append(Piece.of(rows, {"features": features, "frames": frames}))
        between = processor.audio_eos_token + processor.audio_bos_token
        return Layout.of(between.join(texts), processor.audio_token), pieces


class Network(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.audio_tower = AutoModel.from_config(config.audio_config, dtype=torch.float32)
        self.multi_modal_projector = Qwen2AudioMultiModalProjector(config)

    def forward(self, piece: Tensors) -> Tensor:
        # The tower's own forward pads every sound to 30 s and masks the padding. Leaving the
        # padding out gives the same rows, in a time that follows the sound's length.
        tower = self.audio_tower
        length = (int(piece["frames"]) + 1) // 2
        convolved = gelu(tower.conv2(gelu(tower.conv1(piece["features"][None].clone()))))
        hidden = convolved.mT[:, :length] + tower.embed_positions.weight[:length]
        for layer in tower.layers:
            hidden = layer(hidden, None)
        pooled = tower.avg_pooler(hidden.mT).mT
        rows: Tensor = self.multi_modal_projector(tower.layer_norm(pooled))[0]
        return rows
