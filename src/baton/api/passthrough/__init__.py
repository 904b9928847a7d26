"""`--passthrough`: requests that are forwarded to vLLM as they came."""
