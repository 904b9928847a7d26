"""The Responses API with stored state: chains, background work and streams that resume."""
