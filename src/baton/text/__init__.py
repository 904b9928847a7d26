"""Text processing: the tokeniser, chat templates, tool calls, grammars and stop strings."""
