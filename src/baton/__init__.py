"""Baton: an LLM server whose requests can change workers at any token."""
