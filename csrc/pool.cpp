#include "pool.h"

#include <chrono>
#include <utility>

#ifdef __linux__
#include <sched.h>
#endif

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

bool always() { return true; }

void pin_to([[maybe_unused]] int core) {
#ifdef __linux__
  cpu_set_t* cores = CPU_ALLOC(core + 1);
  CPU_ZERO_S(CPU_ALLOC_SIZE(core + 1), cores);
  CPU_SET_S(core, CPU_ALLOC_SIZE(core + 1), cores);
  sched_setaffinity(0, CPU_ALLOC_SIZE(core + 1), cores);
  CPU_FREE(cores);
#endif
}

}  // namespace

void Pool::arrange(int threads, Lending lending) {
  close();
  closing_ = false;
  own_ = active_ = threads;
  lending_ = std::move(lending);
  runs_ = std::vector<Run>(threads + lending_.others.size());
  for (int thread = 1; thread < threads; ++thread) helpers_.emplace_back(&Pool::help, this, thread);
  for (int core : lending_.others) {
    const int thread = threads + int(borrowers_.size());
    helpers_.emplace_back(&Pool::visit, this, thread, std::ref(borrowers_.emplace_back(core)));
  }
}

void Pool::close() {
  rest();
  {
    std::lock_guard lock(mutex_);
    closing_ = true;
    ++jobs_;
  }
  wake_.notify_all();
  for (Borrower& borrower : borrowers_) {
    borrower.asleep = false;
    borrower.asleep.notify_one();
  }
  for (auto& helper : helpers_) helper.join();
  helpers_.clear();
  borrowers_.clear();
}

void Pool::rest() {
  for (const auto* cores : {&lending_.own, &lending_.others})
    for (int core : *cores) lending_.board.leave(core);
}

double Pool::own_share() {
  const uint64_t items = std::exchange(items_, 0), lent = borrower_items_.exchange(0);
  return lent < items ? 1 - double(lent) / double(items) : 1;
}

void Pool::invite() {
  const uint64_t now = Board::now();
  for (int core : lending_.own) lending_.board.take(core, true, now);
  active_ = own_;
  for (Borrower& borrower : borrowers_)
    active_ += borrower.invited = lending_.board.take(borrower.core, false, now);
}

bool Pool::note_progress() {
  progress_.store(progress() + 1, std::memory_order_relaxed);  // only the caller writes it
  return true;
}

void Pool::run(int items, Call call, const void* work) {
  [[maybe_unused]] FlushDenormals flush;
  if (!borrowers_.empty()) invite();
  items_ += items;
  if (items <= 1 || active_ == 1) {
    for (int item = 0; item < items && note_progress(); ++item) call(work, item);
    return;
  }
  // A helper reads these only after a claim, and the job cannot end while it holds one.
  call_ = call;
  work_ = work;
  unfinished_ = items;
  const auto bound = [&](uint64_t share) { return (share * items + active_ - 1) / active_; };
  for (int thread = 0, share = 0; share < active_; ++thread)
    if (thread < own_ || borrowers_[thread - own_].invited) {
      runs_[thread].range = bound(share) | bound(share + 1) << 32;
      ++share;
    }
  ++jobs_;
  if (sleepers_ > 0) {
    {
      std::lock_guard lock(mutex_);
    }
    wake_.notify_all();
  }
  for (Borrower& borrower : borrowers_)
    if (borrower.invited && borrower.asleep && borrower.asleep.exchange(false))
      borrower.asleep.notify_one();
  drain(0, [this] { return note_progress(); });
  while (!spin_until([&] { return unfinished_ == 0; })) std::this_thread::yield();
}

template <class Allowed>
int Pool::drain(int thread, const Allowed& allowed) {
  int done = 0;
  for (size_t offset = 0; offset < runs_.size(); ++offset) {
    auto& range = runs_[(thread + offset) % runs_.size()].range;
    for (int item; allowed() && (item = claim(range, offset == 0)) >= 0; ++done) call_(work_, item);
  }
  if (done) unfinished_ -= done;
  return done;
}

void Pool::help(int thread) {
  [[maybe_unused]] FlushDenormals flush;
  for (uint32_t seen = jobs_; !closing_;) {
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
    drain(thread, always);
  }
}

void Pool::visit(int thread, Borrower& borrower) {
  [[maybe_unused]] FlushDenormals flush;
  pin_to(borrower.core);
  const auto welcome = [&] { return lending_.board.holds(borrower.core); };
  for (uint32_t seen = jobs_; !closing_;) {
    const auto called = [&] { return jobs_ != seen; };
    while (welcome() && !spin_until(called) && unfinished_ > 0) std::this_thread::yield();
    // A call that it misses here costs its help with that one job.
    if (!welcome() || !called()) {
      borrower.asleep = true;
      if (!closing_) borrower.asleep.wait(true);
    }
    seen = jobs_;
    borrower_items_ += drain(thread, welcome);
  }
}

}  // namespace baton
