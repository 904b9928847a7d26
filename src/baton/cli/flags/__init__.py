"""Reads flags from the command line, the environment and a config file."""
