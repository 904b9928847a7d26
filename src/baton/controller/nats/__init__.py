"""A controller's part in a NATS cluster."""
