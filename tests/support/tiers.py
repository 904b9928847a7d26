"""Code for the sitecustomize.py of a server that has tiers."""

# A tiny model computes a page about as fast as a tier reads it, so the choice would be by chance.
ALWAYS_READ = """
import baton.engine.cache.tiers
baton.engine.cache.tiers.beats_computing = lambda *_: True
"""
