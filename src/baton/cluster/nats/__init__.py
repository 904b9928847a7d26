"""Discovery and the prefill queue, on a NATS broker."""
