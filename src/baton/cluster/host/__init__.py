"""This host's cores, memory, devices and ports."""
