"""The operator's settings, and the checks on them."""
