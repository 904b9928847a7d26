"""Reads safetensors that were saved quantized. Each method has a module here."""
