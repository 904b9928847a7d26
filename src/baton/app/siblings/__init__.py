"""`--api-server-count`: several frontends on one HTTP port."""
