"""GPU memory that processes can share, through CUDA's driver. This has never run on a GPU.

It uses the driver's virtual memory calls, and not cudaIpcGetMemHandle. Their memory is passed as a
file descriptor, and lives until the last process unmaps it, so reading a dead holder's is safe.
It is also separate from torch's allocator, whose settings therefore do not matter.

The names, numbers and structures are those of cuda.h.
"""

import ctypes
import weakref
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

LIBRARY = "libcuda.so.1"
_ALLOCATION_TYPE_PINNED = _LOCATION_TYPE_DEVICE = _HANDLE_TYPE_FD = _STREAM_NON_BLOCKING = 1
_GRANULARITY_MINIMUM = 0
_ACCESS_READ_WRITE = 3
_NONE = c_uint64(0)  # for flags, offsets and hints


class CudaError(Exception):
    pass


class _AllocationProp(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("requested_handle_types", c_int),
        ("location_type", c_int),
        ("location_id", c_int),
        ("win32_metadata", c_void_p),
        ("alloc_flags", c_uint64),
    )


class _AccessDesc(ctypes.Structure):
    _fields_ = (("location_type", c_int), ("location_id", c_int), ("flags", c_int))


class Mapping:
    """Device memory at an address of this process. It is unmapped with its last reference."""

    def __init__(self, start: int, size: int) -> None:
        self.start, self.size = start, size
        # With this, torch.as_tensor makes a view of the memory.
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (start, False),
            "version": 2,
        }


class Driver:
    """Calls for one GPU, in the context that torch uses there. Any thread may make them."""

    def __init__(self, gpu: int) -> None:
        try:
            self._library = ctypes.CDLL(LIBRARY)
        except OSError as error:
            raise CudaError(str(error)) from error
        self._gpu, self._context, self._stream, device = gpu, c_void_p(), c_void_p(), c_int()
        self._check("cuInit", c_uint(0))
        self._check("cuDeviceGet", byref(device), gpu)
        self._check("cuDevicePrimaryCtxRetain", byref(self._context), device)
        self._call("cuStreamCreate", byref(self._stream), _STREAM_NON_BLOCKING)

    def create(self, size: int) -> tuple[Mapping, int]:
        """Allocates at least `size` bytes. Returns them, and a descriptor for other processes."""
        prop = _AllocationProp(
            _ALLOCATION_TYPE_PINNED, _HANDLE_TYPE_FD, _LOCATION_TYPE_DEVICE, self._gpu
        )
        unit, handle, fd = c_size_t(), c_uint64(), c_int()
        self._call("cuMemGetAllocationGranularity", byref(unit), byref(prop), _GRANULARITY_MINIMUM)
        size += -size % unit.value
        self._call("cuMemCreate", byref(handle), c_size_t(size), byref(prop), _NONE)
        try:
            mapping = self._map(handle, size)
            self._call("cuMemExportToShareableHandle", byref(fd), handle, _HANDLE_TYPE_FD, _NONE)
        finally:
            self._call("cuMemRelease", handle)
        return mapping, fd.value

    def open(self, fd: int, size: int) -> Mapping:
        """Maps all of what `create` made in another process. The caller still owns `fd`.

        That process's GPU need not be visible to this one, but the two need peer access.
        """
        handle = c_uint64()
        self._call("cuMemImportFromShareableHandle", byref(handle), c_void_p(fd), _HANDLE_TYPE_FD)
        try:
            return self._map(handle, size)
        finally:
            self._call("cuMemRelease", handle)

    def copy(self, target: int, source: int, size: int) -> None:
        """Copies between addresses, beside the steps. The copy has ended when this returns."""
        addresses = c_uint64(target), c_uint64(source)
        self._call("cuMemcpyDtoDAsync_v2", *addresses, c_size_t(size), self._stream)
        self._call("cuStreamSynchronize", self._stream)

    def _map(self, handle: c_uint64, size: int) -> Mapping:
        start, length = c_uint64(), c_size_t(size)
        self._call("cuMemAddressReserve", byref(start), length, _NONE, _NONE, _NONE)
        mapping = Mapping(start.value, size)
        weakref.finalize(mapping, self._unmap, start, length).atexit = False
        self._call("cuMemMap", start, length, _NONE, handle, _NONE)
        access = _AccessDesc(_LOCATION_TYPE_DEVICE, self._gpu, _ACCESS_READ_WRITE)
        self._call("cuMemSetAccess", start, length, byref(access), c_size_t(1))
        return mapping

    def _unmap(self, start: c_uint64, length: c_size_t) -> None:
        """Ignores errors, since it also cleans up after a mapping that failed."""
        self._library.cuCtxSetCurrent(self._context)
        self._library.cuMemUnmap(start, length)
        self._library.cuMemAddressFree(start, length)

    def _call(self, name: str, *arguments: object) -> None:
        self._check("cuCtxSetCurrent", self._context)  # a new thread has none
        self._check(name, *arguments)

    def _check(self, name: str, *arguments: object) -> None:
        if code := getattr(self._library, name)(*arguments):
            text = c_char_p()
            self._library.cuGetErrorString(code, byref(text))
            raise CudaError(f"{name} failed with {code}: {(text.value or b'unknown').decode()}")
