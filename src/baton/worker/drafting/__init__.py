"""Drafts from a network: a small model, or the target's own multi-token head."""
