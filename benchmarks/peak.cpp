// Prints this machine's read bandwidth (bytes/s) and its fp32 or bf16 arithmetic peak (flop/s),
// on the given number of threads. It shares no code with the kernels.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#if defined(__AVX512F__)
#include <immintrin.h>
constexpr int kBytes = 64, kSums = 24;
#elif defined(__AVX2__)
constexpr int kBytes = 32, kSums = 12;
#else
constexpr int kBytes = 16, kSums = 12;
#endif
using Vec = float __attribute__((vector_size(kBytes)));
using Bits = unsigned __attribute__((vector_size(kBytes)));

volatile unsigned sink;
volatile float seed = 1;

// The median of five timings of work(thread) on every thread.
template <class Work>
double seconds(int threads, const Work& work) {
  std::vector<double> times;
  for (int round = 0; round < 5; ++round) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::jthread> pool;
    for (int thread = 0; thread < threads; ++thread) pool.emplace_back(work, thread);
    pool.clear();
    times.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  std::sort(times.begin(), times.end());
  return times[2];
}

template <int kStreams, int kAhead>
void read(const char* data, size_t size) {
  Bits all{};
  for (size_t at = 0; at < size / kStreams; at += 64)
    for (int stream = 0; stream < kStreams; ++stream) {
      const char* line = data + stream * (size / kStreams) + at;
      if (kAhead) __builtin_prefetch(line + kAhead);
      for (int i = 0; i < 64; i += kBytes) all |= *reinterpret_cast<const Bits*>(line + i);
    }
  sink = all[0];
}

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]);
  const size_t share = (size_t{2048} / threads) << 20, size = share * threads;
  char* data = static_cast<char*>(std::aligned_alloc(2 << 20, size + (2 << 20) - size % (2 << 20)));
  madvise(data, size, MADV_HUGEPAGE);
  std::memset(data, 1, size);
  double bandwidth = 0;
  for (auto way :
       {read<1, 0>, read<1, 2048>, read<2, 0>, read<2, 1024>, read<4, 0>, read<4, 512>, read<8, 0>})
    bandwidth =
        std::max(bandwidth, size / seconds(threads, [&](int t) { way(data + t * share, share); }));

  constexpr long kRounds = 40'000'000;
  double flops = 2.0 * kBytes / 4 * kSums * kRounds * threads;
  flops /= seconds(threads, [](int) {
    Vec sums[kSums];
    const Vec x = Vec{} + seed;
    for (Vec& sum : sums) sum = Vec{} + seed;
    for (long round = 0; round < kRounds; ++round)
#pragma GCC unroll 24
      for (Vec& sum : sums) {
#ifdef __AVX512BF16__
        sum = _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)x);
#else
        sum = sum * x + x;
#endif
      }
    for (const Vec& sum : sums) sink = sum[0] > 0;
  });
#ifdef __AVX512BF16__
  flops *= 2;
#endif
  std::printf("%g %g\n", bandwidth, flops);
}
