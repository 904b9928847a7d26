"""The functions of `plain`, in Triton. A GPU runs these, on the current device and stream.

None waits for the device. Each is compiled for a model's shapes, and for nothing that changes from
step to step. An offset that grows with rows or pages is 64 bits wide.
"""

from baton.backends.torch.kernels.attention import attend
from baton.backends.torch.kernels.rows import rms_norm, rotate, silu_mul, write_kv

__all__ = ["attend", "rms_norm", "rotate", "silu_mul", "write_kv"]
