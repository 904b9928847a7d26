"""The CPU back end, on the C++ kernels in baton._native."""
