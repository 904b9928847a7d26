"""Where stored responses are kept: in memory, in SQLite, or on NATS (cluster/nats/responses.py)."""
