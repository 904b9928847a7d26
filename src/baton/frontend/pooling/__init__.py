"""Requests that pool hidden states: scores, reranking and classes. Embeddings build on them too."""
