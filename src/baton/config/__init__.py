"""Declares the settings (groups.py), reads them (options.py) and checks them (settings.py)."""
