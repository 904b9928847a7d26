"""`--api-server-count`: several frontend processes on one port."""
