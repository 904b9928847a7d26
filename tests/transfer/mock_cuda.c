// Stands in for CUDA's driver, with host memory. It is compiled against the real cuda.h, so it
// reads the arguments as the driver would, and it refuses what that header's comments forbid.
#define _GNU_SOURCE
#include <cuda.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { UNIT = 2 << 20 };
static int primary;
static __thread CUcontext current;
static __thread struct {
  void *target, *source;
  size_t size;
} pending;

// MOCK_CUDA_FAILS names a call that is to fail.
#define REQUIRE(condition)                                                 \
  const char* fails = getenv("MOCK_CUDA_FAILS");                           \
  if (fails && !strcmp(fails, __func__)) return CUDA_ERROR_NOT_SUPPORTED;  \
  if (current != (CUcontext) & primary) return CUDA_ERROR_INVALID_CONTEXT; \
  if (!(condition)) return CUDA_ERROR_INVALID_VALUE

static int is_gpu(CUmemLocation at) { return at.type == CU_MEM_LOCATION_TYPE_DEVICE && at.id == 0; }

static int is_shareable(const CUmemAllocationProp* prop) {
  return prop->type == CU_MEM_ALLOCATION_TYPE_PINNED && is_gpu(prop->location) &&
         prop->requestedHandleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR &&
         !prop->win32HandleMetaData && !prop->allocFlags.compressionType && !prop->allocFlags.usage;
}

CUresult cuGetErrorString(CUresult code, const char** text) {
  *text = code == CUDA_ERROR_NOT_SUPPORTED ? "operation not supported" : NULL;
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) { return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS; }

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = (CUcontext)&primary;
  return device ? CUDA_ERROR_INVALID_DEVICE : CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  current = context;
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  REQUIRE(flags == CU_STREAM_NON_BLOCKING);
  *stream = (CUstream)&primary;
  return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t* unit, const CUmemAllocationProp* prop,
                                       CUmemAllocationGranularity_flags option) {
  REQUIRE(is_shareable(prop) && option == CU_MEM_ALLOC_GRANULARITY_MINIMUM);
  *unit = UNIT;
  return CUDA_SUCCESS;
}

// A handle is a file descriptor.
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* prop, unsigned long long flags) {
  REQUIRE(is_shareable(prop) && size % UNIT == 0 && !flags);
  *handle = memfd_create("mock-gpu", MFD_CLOEXEC);
  return ftruncate(*handle, size) ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  REQUIRE(!close(handle));
  return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void* fd, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
  REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && !flags);
  *(int*)fd = dup(handle);
  return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* fd,
                                        CUmemAllocationHandleType type) {
  REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  *handle = dup((int)(size_t)fd);
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* start, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
  REQUIRE(!alignment && !hint && !flags);
  *start = (CUdeviceptr)mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr start, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
  struct stat file;
  REQUIRE(!fstat(handle, &file) && size == (size_t)file.st_size && !offset && !flags);
  mmap((void*)start, size, PROT_NONE, MAP_SHARED | MAP_FIXED, handle, 0);
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr start, size_t size, const CUmemAccessDesc* access,
                        size_t count) {
  REQUIRE(count == 1 && is_gpu(access->location) &&
          access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  mprotect((void*)start, size, PROT_READ | PROT_WRITE);
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t size) {
  REQUIRE(start);
  mmap((void*)start, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t size) {
  REQUIRE(!munmap((void*)start, size));
  return CUDA_SUCCESS;
}

// The copy is made only when it is waited for.
CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t size, CUstream stream) {
  REQUIRE(stream == (CUstream)&primary);
  pending.target = (void*)target;
  pending.source = (void*)source;
  pending.size = size;
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  REQUIRE(stream == (CUstream)&primary);
  memcpy(pending.target, pending.source, pending.size);
  pending.size = 0;
  return CUDA_SUCCESS;
}
