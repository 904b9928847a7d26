"""What is derived from the cluster token, so that the token itself never travels in the clear."""

import functools
import hashlib
import hmac

MIN_TOKEN_LENGTH = 16


@functools.lru_cache(maxsize=8)
def _stretched(token: str) -> bytes:
    return hashlib.pbkdf2_hmac("sha256", token.encode(errors="surrogatepass"), b"baton", 20_000)


def derive(token: str, purpose: bytes) -> bytes:
    """32 bytes that are of no use for any other purpose."""
    return hmac.digest(_stretched(token), purpose, "sha256")
