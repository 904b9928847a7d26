"""The signature of a thinking block, which clients send back unread.

It proves nothing. If the client asked for the reasoning to be omitted, the signature carries it, so
that the next turn's prompt has it.
"""

import base64

_PREFIX = "baton1:"


def write_signature(omitted_reasoning: str) -> str:
    return _PREFIX + base64.b64encode(omitted_reasoning.encode()).decode()


def read_signature(signature: str) -> str:
    """The reasoning that it carries. Another server's signature carries none."""
    if not signature.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_PREFIX)).decode()
    except ValueError:
        return ""
