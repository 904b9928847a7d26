"""Reads and checks a model's weight files."""
