// Memory that grows on demand and forgets its contents when it does.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <memory>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace baton {

class Scratch {
 public:
  void* reserve(size_t bytes) {
    if (bytes > size_) {
      size_ = 0;
      memory_.reset();
      const size_t size = std::bit_ceil(std::max<size_t>(bytes, 64));
      memory_.reset(std::aligned_alloc(size < kHugePage ? 64 : kHugePage, size));
      if (!memory_) throw std::bad_alloc();
#ifdef __linux__
      if (size >= kHugePage) madvise(memory_.get(), size, MADV_HUGEPAGE);
#endif
      size_ = size;
    }
    return memory_.get();
  }

 private:
  static constexpr size_t kHugePage = 2 << 20;
  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };
  std::unique_ptr<void, Free> memory_;
  size_t size_ = 0;
};

}  // namespace baton
