"""Runs the model's vision or audio encoder, on a worker."""
