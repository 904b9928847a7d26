"""Runs architectures that are not in models/arch on transformers, with Baton's attention."""
