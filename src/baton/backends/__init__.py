"""Arithmetic and page storage."""
