"""Finds and reads a model's folder, and defines the architectures that Baton computes."""
