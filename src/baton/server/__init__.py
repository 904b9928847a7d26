"""Wires a frontend process together, for `baton serve` and `baton worker`."""
