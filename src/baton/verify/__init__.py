"""`baton verify`: checks, as an ordinary client, that answers stay the same while workers fail.

Start at trial.py.
"""
