// Who is using each core of a host, in memory that its workers share.
//
// A core's word holds its user and a deadline. Its owner takes it at any time, and anybody else
// only when it is free or the deadline has passed, so a worker that dies or freezes keeps nothing.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>

namespace baton {

class Board {
 public:
  static constexpr size_t kCoreWords = 8;  // a cache line

  Board() = default;
  Board(uint64_t* words, int user) : words_(words), user_(uint64_t(user + 1) << kTimeBits) {}

  static uint64_t now() {
    using namespace std::chrono;
    return duration_cast<milliseconds>(steady_clock::now().time_since_epoch()).count();
  }

  bool holds(int core) const { return is_ours(word(core).load(std::memory_order_relaxed)); }

  // Takes the core or renews its deadline. False if it is in use, and is not ours to take.
  bool take(int core, bool owner, uint64_t now) {
    uint64_t seen = word(core).load(std::memory_order_relaxed);
    const uint64_t deadline = seen & kTimeMask, fresh = user_ | (now + kHoldMilliseconds);
    if (is_ours(seen) && deadline > now + kHoldMilliseconds * 3 / 4) return true;
    if (owner) word(core) = fresh;
    return owner ||
           ((is_ours(seen) || deadline <= now) && word(core).compare_exchange_strong(seen, fresh));
  }

  void leave(int core) {
    if (uint64_t seen = word(core).load(); is_ours(seen))
      word(core).compare_exchange_strong(seen, 0);
  }

 private:
  static constexpr int kTimeBits = 46;
  static constexpr uint64_t kTimeMask = (uint64_t{1} << kTimeBits) - 1, kHoldMilliseconds = 2000;

  std::atomic_ref<uint64_t> word(int core) const {
    return std::atomic_ref<uint64_t>(words_[core * kCoreWords]);
  }
  bool is_ours(uint64_t seen) const { return (seen & ~kTimeMask) == user_; }

  uint64_t* words_ = nullptr;
  uint64_t user_ = 0;
};

}  // namespace baton
