"""Speculative decoding: guesses at a sequence's next tokens, checked several in a step.

A token is drawn from (seed, choice, position), from logits that do not depend on the batch. So a
drafted token is kept only if it equals what is drawn there, and no answer depends on any draft.
"""
