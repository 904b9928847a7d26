"""Decides what one worker computes next, and who owns each page. It has no sockets or clocks."""
