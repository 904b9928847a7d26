"""The HTTP layer. Start at routes.py; sse.py sends and streams the replies."""
