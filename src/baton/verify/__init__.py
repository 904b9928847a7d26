"""Checks, as an ordinary client, that answers stay the same while workers fail."""
