"""The values of --tool-call-parser and --reasoning-parser.

They are kept apart from `baton.text`, so that the command line starts without loading a tokeniser.
"""

from typing import Literal

CallFormat = Literal["auto", "hermes", "llama3_json", "mistral"]
ReasoningFormat = Literal["auto", "think", "none"]
