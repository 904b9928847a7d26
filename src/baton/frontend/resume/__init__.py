"""Streams that a client can resume on any frontend, with `Last-Event-ID`. See docs/resuming.md."""
