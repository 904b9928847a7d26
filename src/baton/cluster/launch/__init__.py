"""Starts workers as processes or threads, and restarts those that end."""
