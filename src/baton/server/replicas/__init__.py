"""`--api-server-count`: several frontends on one port, and the primary that starts them."""
