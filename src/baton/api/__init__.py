"""The HTTP layer: routes, keys, request bodies and event streams."""
