"""OpenAI's requests and replies, with the extensions of vLLM and others."""
