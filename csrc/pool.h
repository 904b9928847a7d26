// Threads that share out the items of one job at a time.
//
// Each thread has a run of neighbouring items, so its reads stream. When that is done it takes
// items from the far end of the others' runs. The caller works too, and waits only for items that
// were claimed, so a helper that is asleep or descheduled delays nothing else.
//
// A borrower is a helper on another worker's core. It joins a job only while that worker is idle,
// and checks again before each item.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "board.h"

namespace baton {

struct Lending {
  Board board;
  std::vector<int> own, others;  // cores
};

class Pool {
 public:
  explicit Pool(int threads) { arrange(threads, {}); }
  ~Pool() { close(); }

  // Replaces the helpers. The new ones, borrowers aside, run wherever the calling thread may.
  void arrange(int threads, Lending lending);
  // Lets others have the cores, until the next job.
  void rest();

  // How many took part in the last job.
  int threads() const { return active_; }
  // The share of recent items that borrowers did not do. Each call starts the count afresh.
  double own_share();
  // Grows for as long as the caller's work goes on. Any thread may ask.
  uint64_t progress() const { return progress_.load(std::memory_order_relaxed); }

  // Calls work(item) once for each item below `items`. One caller at a time; work must not throw.
  template <class Work>
  void each(int items, const Work& work) {
    run(items, [](const void* w, int item) { (*static_cast<const Work*>(w))(item); }, &work);
  }

 private:
  using Call = void (*)(const void*, int);
  struct alignas(64) Run {
    std::atomic<uint64_t> range{0};  // the next item in the low half, the end in the high half
  };

  struct alignas(64) Borrower {
    int core;
    bool invited = false;
    std::atomic<bool> asleep{false};
  };

  void close();
  void run(int items, Call call, const void* work);
  void invite();
  bool note_progress();
  void help(int thread);
  void visit(int thread, Borrower& borrower);
  template <class Allowed>
  int drain(int thread, const Allowed& allowed);

  int own_ = 1, active_ = 1;
  Lending lending_;
  std::deque<Borrower> borrowers_;
  std::vector<Run> runs_;  // of its own threads, and then of the borrowers
  alignas(64) uint64_t items_ = 0;
  std::atomic<uint64_t> progress_{0};
  std::atomic<uint64_t> borrower_items_{0};
  std::vector<std::thread> helpers_;
  // Helpers read these for every item, so they are kept off the line that counts progress.
  alignas(64) Call call_ = nullptr;
  const void* work_ = nullptr;
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<uint32_t> jobs_{0};
  std::atomic<int> sleepers_{0};
  std::atomic<bool> closing_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace baton
