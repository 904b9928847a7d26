"""Moving blocks of bytes from a holder to a taker, under a lease."""
