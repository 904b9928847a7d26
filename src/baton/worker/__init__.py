"""An engine, an encoder or a vLLM server on the wire."""
