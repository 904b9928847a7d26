"""A model's tokeniser."""
