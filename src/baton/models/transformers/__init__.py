"""Other architectures, which transformers computes with Baton's attention."""
