"""Connects a controller to a NATS cluster."""
