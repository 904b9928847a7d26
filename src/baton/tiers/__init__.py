"""Keeps blocks of KV by key, on disk and in host memory. docs/kv-cache.md describes the tiers."""
