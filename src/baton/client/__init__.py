"""Resumes a stream that was cut, on the client's side.

`resumption.py` has the rules, which `baton chat` and `baton verify` follow too. `sdk.py` applies
them to the OpenAI and Anthropic SDKs, as `baton.resumable`.
"""
