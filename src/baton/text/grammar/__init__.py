"""Structured output: compiles grammars, and computes their token masks."""
