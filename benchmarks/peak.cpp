// Prints the arithmetic peak (flop/s, in bf16 if the CPU has it) on the given number of threads.
// Then, for each line of input, it measures and prints the read bandwidth (bytes/s), which on a
// shared host changes from second to second. It shares no code with the kernels.
#include <sys/mman.h>

#include <algorithm>
#include <array>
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

// The time that work(thread) takes on every thread at once.
template <class Work>
double seconds(int threads, const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  std::vector<std::jthread> pool;
  for (int thread = 1; thread < threads; ++thread) pool.emplace_back(work, thread);
  work(0);
  pool.clear();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

template <int kStreams, int kAhead>
void read(const char* data, size_t size) {
  Bits all[kStreams] = {};
  for (size_t at = 0; at < size / kStreams; at += 64)
    for (int stream = 0; stream < kStreams; ++stream) {
      const char* line = data + stream * (size / kStreams) + at;
      if (kAhead) __builtin_prefetch(line + kAhead);
      for (int i = 0; i < 64; i += kBytes) all[stream] |= *reinterpret_cast<const Bits*>(line + i);
    }
  for (const Bits& bits : all)
    for (int i = 0; i < kBytes / 4; ++i) sink = bits[i];
}

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]);
  // Far more than the caches hold, and not a power of two, at which streams would collide.
  const size_t share = (size_t{32768} / threads | 1) * 24 * 2752, size = share * threads;
  char* data = static_cast<char*>(std::aligned_alloc(2 << 20, size + (2 << 20) - size % (2 << 20)));
  madvise(data, size, MADV_HUGEPAGE);
  std::memset(data, 1, size);
  const std::array ways{read<1, 2048>, read<2, 0>,   read<2, 1024>, read<3, 0>,
                        read<4, 0>,    read<4, 512>, read<8, 0>};
  const auto time_of = [&](size_t way) {
    return seconds(threads, [&](int t) { ways[way](data + t * share, share); });
  };
  std::array<double, ways.size()> totals{};
  for (size_t turn = 0; turn < 5 * ways.size(); ++turn)
    totals[turn % ways.size()] += time_of(turn % ways.size());
  const size_t best = std::min_element(totals.begin(), totals.end()) - totals.begin();

  constexpr long kRounds = 30'000'000;
  double flops = 2.0 * kBytes / 4 * kSums * kRounds * threads;
  const auto multiply = [](int) {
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
  };
  std::array<double, 30> times;  // the best of many, since a shared host can halve any one
  for (double& time : times) time = seconds(threads, multiply);
  flops /= *std::min_element(times.begin(), times.end());
#ifdef __AVX512BF16__
  flops *= 2;
#endif
  std::printf("%g\n", flops);
  while (std::fflush(stdout) == 0 && std::getchar() != EOF)
    std::printf("%g\n", size / time_of(best));
}
