"""Runs the model's media processor in a child process of the frontend."""
