"""A stock vLLM server as a worker. docs/vllm.md describes what it can and cannot do."""
