"""Decoders that Baton has no file for: transformers computes them, with Baton's attention."""
