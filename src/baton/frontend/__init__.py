"""A request's life without HTTP, from admission to output. `api` and `llm` both use it."""
