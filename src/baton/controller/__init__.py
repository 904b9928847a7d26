"""Starts, sizes, replaces and drains workers."""
