"""Moves KV pages and embeddings between workers, as blocks of bytes under a lease.

The taker (taker.py) pulls from the holder (holder.py), using the messages of wire.py and one of the
transports: shared memory or TCP (transports.py), CUDA IPC (ipc.py) or NIXL (nixl.py).
"""
