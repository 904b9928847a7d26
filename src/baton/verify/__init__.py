"""`baton verify`: checks, as an ordinary client, that answers stay the same while processes fail.

Start at trial.py.
"""
