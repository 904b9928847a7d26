"""Tool calls and reasoning: their formats, parser and grammar."""
