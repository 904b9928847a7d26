#include "sample.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace baton {
namespace {

constexpr float kLog2e = 1.44269504f;

// SplitMix64's finaliser.
uint64_t mix(uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// In [0, 1), from the counters alone.
double uniform(const Draw& draw) {
  const uint64_t bits = mix(mix(draw.seed) ^ (uint64_t{draw.choice} << 32 | draw.position));
  return double(bits >> 11) * 0x1p-53;
}

// Tokens rank by logit, and then by the lower id. Only the tokens near a cut are ever sorted: the
// rest are placed by their bucket, which is their distance below the best logit.
class Ranking {
 public:
  Ranking(const float* logits, int vocab, float best) : logits_(logits), buckets_(vocab) {
    for (int id = 0; id < vocab; ++id) {
      const float distance = (best - logits[id]) * 32;
      buckets_[id] = uint16_t(distance < kBuckets - 1 ? distance : kBuckets - 1);
    }
  }

  // The ids in buckets `from` to `to`, best first.
  std::vector<int> sorted(int from, int to) const {
    std::vector<int> ids;
    for (int id = 0; id < int(buckets_.size()); ++id)
      if (buckets_[id] >= from && buckets_[id] <= to && !std::isnan(logits_[id])) ids.push_back(id);
    std::stable_sort(ids.begin(), ids.end(), [&](int a, int b) { return logits_[a] > logits_[b]; });
    return ids;
  }

  // The bucket in which the best tokens' sizes reach `limit`, and their sum before that bucket.
  template <class Size>
  std::pair<int, double> reach(double limit, const Size& size) const {
    std::array<double, kBuckets> sums{};
    for (int id = 0; id < int(buckets_.size()); ++id) sums[buckets_[id]] += size(id);
    double before = 0;
    int bucket = 0;
    for (; bucket < kBuckets - 1 && before + sums[bucket] < limit; ++bucket) before += sums[bucket];
    return {bucket, before};
  }

  // Zeroes all weights but those of the fewest best tokens whose sizes reach `limit`.
  template <class Size>
  void cut(float* weights, double limit, const Size& size) const {
    auto [bucket, sum] = reach(limit, size);
    for (int id : sorted(bucket, bucket)) {
      const bool keep = sum < limit;
      sum += size(id);
      if (!keep) weights[id] = 0;
    }
    for (int id = 0; id < int(buckets_.size()); ++id)
      weights[id] = buckets_[id] > bucket ? 0 : weights[id];
  }

 private:
  static constexpr int kBuckets = 2048;
  const float* logits_;
  std::vector<uint16_t> buckets_;
};

double one(int) { return 1; }

// The sum of each stretch of weights, in a fixed order.
constexpr int kStretch = 256;
std::vector<double> stretch_sums(const std::vector<float>& weights) {
  std::vector<double> sums;
  for (size_t start = 0; start < weights.size(); start += kStretch) {
    double lanes[8] = {};
    for (size_t i = start; i < start + kStretch; i += 8)
      for (int lane = 0; lane < 8; ++lane) lanes[lane] += weights[i + lane];
    double& sum = sums.emplace_back();
    for (double lane : lanes) sum += lane;
  }
  return sums;
}

double total_of(const std::vector<double>& sums) {
  double total = 0;
  for (double sum : sums) total += sum;
  return total;
}

// The index at which the running sum passes `target`, which is left counting from that index.
template <class T>
int walk(const T* sizes, int count, double& target) {
  int last = 0;
  for (int i = 0; i < count; ++i) {
    if (sizes[i] <= 0) continue;
    if (target < sizes[i]) return i;
    target -= sizes[i];
    last = i;
  }
  target = INFINITY;  // rounding carried it past the end
  return last;
}

int first_equal(const float* values, int count, float value) {
  const int index = int(std::find(values, values + count, value) - values);
  return index < count ? index : 0;
}

}  // namespace

Sampled sample(const Kernels& kernels, const float* logits, const Draw& draw) {
  const int vocab = draw.vocab;
  const float best = kernels.maximum(logits, vocab);
  Sampled result{};
  std::vector<float> weights;
  if (draw.temperature > 0 || draw.logprobs >= 0)
    weights.resize((vocab + kStretch - 1) / kStretch * kStretch);

  const float scale = kLog2e / draw.temperature;
  if (!std::isfinite(scale)) {
    result.token = first_equal(logits, vocab, best);
  } else {
    kernels.exponentiate(logits, vocab, best, scale, weights.data());
    const bool by_count = draw.top_k > 0 && draw.top_k < vocab;
    if (by_count || draw.top_p < 1) {
      const Ranking ranking(logits, vocab, best);
      if (by_count) ranking.cut(weights.data(), draw.top_k, one);
      // The best token weighs 1, so it is always kept.
      if (draw.top_p < 1)
        ranking.cut(weights.data(), std::max(0.5, draw.top_p * total_of(stretch_sums(weights))),
                    [&](int id) { return weights[id]; });
    }
    const auto sums = stretch_sums(weights);
    double target = uniform(draw) * total_of(sums);
    const int start = walk(sums.data(), int(sums.size()), target) * kStretch;
    result.token = start + walk(weights.data() + start, kStretch, target);
  }

  if (draw.logprobs >= 0) {
    const double log_total =
        std::log(double(kernels.exponentiate(logits, vocab, best, kLog2e, weights.data())));
    const auto logprob = [&](int id) { return float(double(logits[id]) - best - log_total); };
    result.logprob = logprob(result.token);
    if (draw.logprobs > 0) {
      const Ranking ranking(logits, vocab, best);
      for (int id : ranking.sorted(0, ranking.reach(draw.logprobs, one).first))
        if (int(result.top.size()) < draw.logprobs) result.top.emplace_back(id, logprob(id));
    }
  }
  return result;
}

}  // namespace baton
