"""Metrics, traces, request history, request logs and KV events."""
