#include "pool.h"

#include <chrono>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace baton {
namespace {

// Long enough to bridge the gap between two kernels, and short enough that an idle server sleeps.
constexpr auto kSpin = std::chrono::microseconds(50);

// Flushes denormals to zero on this thread for as long as it lives.
class FlushDenormals {
 public:
#if defined(__x86_64__)
  FlushDenormals() : saved_(_mm_getcsr()) { _mm_setcsr(unsigned(saved_) | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(unsigned(saved_)); }
#elif defined(__aarch64__)
  FlushDenormals() {
    asm volatile("mrs %0, fpcr" : "=r"(saved_));
    asm volatile("msr fpcr, %0" : : "r"(saved_ | 1 << 24));
  }
  ~FlushDenormals() { asm volatile("msr fpcr, %0" : : "r"(saved_)); }
#endif

 private:
  uint64_t saved_ = 0;
};

// Whether `ready` came true within kSpin.
template <class Ready>
bool spin_until(const Ready& ready) {
  const auto deadline = std::chrono::steady_clock::now() + kSpin;
  do {
    for (int i = 0; i < 16; ++i) {
      if (ready()) return true;
#if defined(__x86_64__)
      _mm_pause();
#elif defined(__aarch64__)
      asm volatile("yield");
#endif
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

// An item from the front or the back of a run, or -1 if it is empty.
int claim(std::atomic<uint64_t>& run, bool front) {
  uint64_t range = run.load();
  while (uint32_t(range) < range >> 32)
    if (run.compare_exchange_weak(range, front ? range + 1 : range - (uint64_t{1} << 32)))
      return int(front ? uint32_t(range) : (range >> 32) - 1);
  return -1;
}

}  // namespace

Pool::Pool(int threads) : runs_(threads) {
  for (int thread = 1; thread < threads; ++thread) helpers_.emplace_back(&Pool::help, this, thread);
}

Pool::~Pool() {
  {
    std::lock_guard lock(mutex_);
    closing_ = true;
    ++jobs_;
  }
  wake_.notify_all();
  for (auto& helper : helpers_) helper.join();
}

void Pool::run(int items, Call call, const void* work) {
  [[maybe_unused]] FlushDenormals flush;
  if (items <= 1 || threads() == 1) {
    for (int item = 0; item < items; ++item) call(work, item);
    return;
  }
  // A helper reads these only after a claim, and the job cannot end while it holds one.
  call_ = call;
  work_ = work;
  unfinished_ = items;
  const auto bound = [&](uint64_t thread) { return (thread * items + threads() - 1) / threads(); };
  for (int thread = 0; thread < threads(); ++thread)
    runs_[thread].range = bound(thread) | bound(thread + 1) << 32;
  ++jobs_;
  if (sleepers_ > 0) {
    {
      std::lock_guard lock(mutex_);
    }
    wake_.notify_all();
  }
  drain(0);
  while (!spin_until([&] { return unfinished_ == 0; })) std::this_thread::yield();
}

void Pool::drain(int thread) {
  int done = 0;
  for (int offset = 0; offset < threads(); ++offset) {
    auto& range = runs_[(thread + offset) % threads()].range;
    for (int item; (item = claim(range, offset == 0)) >= 0; ++done) call_(work_, item);
  }
  if (done) unfinished_ -= done;
}

void Pool::help(int thread) {
  [[maybe_unused]] FlushDenormals flush;
  for (uint32_t seen = 0;;) {
    const auto called = [&] { return jobs_ != seen; };
    // While others finish a job, the next one is not far off.
    while (!spin_until(called) && unfinished_ > 0) std::this_thread::yield();
    if (!called()) {
      std::unique_lock lock(mutex_);
      ++sleepers_;
      wake_.wait(lock, called);
      --sleepers_;
    }
    seen = jobs_;
    if (closing_) return;
    drain(thread);
  }
}

}  // namespace baton
