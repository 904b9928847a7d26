"""A request's path without HTTP, shared by `api` and `llm`.

parsing.py types the request, admission.py turns it into sequences, service.py submits those to the
router, output.py turns their tokens into text, and openai/ writes the reply.
"""
