"""`LLM` and `AsyncLLM`: a deployment inside a caller's process."""
