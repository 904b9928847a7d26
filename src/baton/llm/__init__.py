"""`LLM` and `AsyncLLM`: a frontend inside the caller's process."""
