"""LoRA adapters: reads a PEFT folder into an `Adapter`, and that into a back end's matrices."""

from baton.models.lora.adapter import adapter_weights, read_adapter

__all__ = ["adapter_weights", "read_adapter"]
