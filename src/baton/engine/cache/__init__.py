"""The KV cache: its pages, the leases on them, and pulls into them."""
