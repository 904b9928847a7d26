// Threads that share out the items of one job at a time.
//
// Each thread has a run of neighbouring items, so its reads stream. When that is done it takes
// items from the far end of the others' runs. The caller works too, and waits only for items that
// were claimed, so a helper that is asleep or descheduled delays nothing else.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace baton {

class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return int(runs_.size()); }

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

  void run(int items, Call call, const void* work);
  void help(int thread);
  void drain(int thread);

  std::vector<Run> runs_;
  std::vector<std::thread> helpers_;
  Call call_ = nullptr;
  const void* work_ = nullptr;
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<uint32_t> jobs_{0};
  std::atomic<int> sleepers_{0};
  std::atomic<bool> closing_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace baton
