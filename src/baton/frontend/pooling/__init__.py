"""Requests that pool hidden states: embeddings, scores, reranking and classes."""
