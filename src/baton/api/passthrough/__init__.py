"""`--passthrough`: requests are forwarded to vLLM, and its replies are returned unchanged."""
