"""Baton's own architectures, one file each."""
