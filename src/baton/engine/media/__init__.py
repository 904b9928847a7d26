"""Media embeddings: the encoder's cache of them, and their delivery to sequences."""
