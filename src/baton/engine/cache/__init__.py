"""The KV cache: which pages each sequence gets, the prefix cache, leases and pulls."""
