"""Model folders, and architectures as plain code over a back end's operations."""
