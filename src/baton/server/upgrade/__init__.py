"""Upgrades a running server on SIGHUP.

A generation is one run of `baton serve`, with its own frontends and workers. The process that the
user started runs the first generation. It also runs the keeper, which starts each later generation
as its child, and stays until the server ends.
"""
