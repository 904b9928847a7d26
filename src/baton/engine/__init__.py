"""What one worker computes next, and who owns each of its pages. No sockets, no clocks."""
