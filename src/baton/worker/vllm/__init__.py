"""Runs a stock vLLM server as a worker. Start at worker.py; docs/vllm.md lists the limits."""
