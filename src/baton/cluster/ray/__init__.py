"""Starts workers as Ray actors."""
