"""Chooses the workers for a sequence, from predicted costs and cached prefixes."""
