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
      if (buckets_[id] >= from && buckets_[id] <= to && logits_[id] > -INFINITY) ids.push_back(id);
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

std::vector<float> edited(const float* logits, int vocab, const Edits& edits) {
  std::vector<float> row(logits, logits + vocab);
  for (const auto& [id, bias] : edits.bias)
    if (id < vocab) row[id] += bias;

  // For each id in the history: one, and one more for each time that it is in the output.
  std::vector<int> counts(edits.history.empty() ? 0 : vocab);
  for (size_t i = 0; i < edits.history.size(); ++i)
    if (const int id = edits.history[i]; id < vocab)
      counts[id] = std::max(counts[id], 1) + (i >= edits.prompt_length);
  for (int id : edits.history) {
    if (id >= vocab || counts[id] == 0) continue;
    const int count = std::exchange(counts[id], 0) - 1;
    const float logit = row[id] < 0 ? row[id] * edits.repetition : row[id] / edits.repetition;
    row[id] = std::clamp(logit, -1e30f, 1e30f) - edits.frequency * float(count) -
              (count ? edits.presence : 0);
  }

  if (!edits.mask.empty())
    for (int id = 0; id < vocab; ++id)
      row[id] = edits.mask[id / 8] >> id % 8 & 1 ? row[id] : -INFINITY;

  std::vector<std::pair<int, float>> lifted;
  for (int id : edits.banned)
    if (id < vocab && row[id] > -INFINITY)
      lifted.emplace_back(id, std::exchange(row[id], -INFINITY));
  if (std::none_of(row.begin(), row.end(), [](float logit) { return logit > -INFINITY; }))
    for (const auto& [id, logit] : lifted) row[id] = logit;
  return row;
}

std::vector<float> room_for_weights(int vocab) {
  return std::vector<float>((vocab + kStretch - 1) / kStretch * kStretch);
}

int choose(const Kernels& kernels, const float* logits, const Draw& draw) {
  const int vocab = draw.vocab;
  const float best = kernels.maximum(logits, vocab), scale = kLog2e / draw.temperature;
  if (!std::isfinite(scale)) return first_equal(logits, vocab, best);

  // The best token weighs 1, so every cut keeps it.
  std::vector<float> weights = room_for_weights(vocab);
  kernels.exponentiate(logits, vocab, best, scale, weights.data());
  if (draw.min_p > 0)
    for (float& weight : weights) weight = weight < draw.min_p ? 0 : weight;
  const bool by_count = draw.top_k > 0 && draw.top_k < vocab;
  if (by_count || draw.top_p < 1) {
    const Ranking ranking(logits, vocab, best);
    if (by_count) ranking.cut(weights.data(), draw.top_k, one);
    if (draw.top_p < 1)
      ranking.cut(weights.data(), std::max(0.5, draw.top_p * total_of(stretch_sums(weights))),
                  [&](int id) { return weights[id]; });
  }
  const auto sums = stretch_sums(weights);
  double target = uniform(draw) * total_of(sums);
  const int start = walk(sums.data(), int(sums.size()), target) * kStretch;
  return start + walk(weights.data() + start, kStretch, target);
}

void score(const Kernels& kernels, const float* logits, const Draw& draw, Sampled& result) {
  const int vocab = draw.vocab;
  const float best = kernels.maximum(logits, vocab), chosen = logits[result.token];
  const double log_total = std::log(
      double(kernels.exponentiate(logits, vocab, best, kLog2e, room_for_weights(vocab).data())));
  const auto logprob = [&](int id) { return float(double(logits[id]) - best - log_total); };
  result.logprob = logprob(result.token);
  result.rank = 1;
  for (int id = 0; id < vocab; ++id)
    result.rank += (logits[id] > chosen) | ((logits[id] == chosen) & (id < result.token));
  if (draw.logprobs > 0) {
    const Ranking ranking(logits, vocab, best);
    for (int id : ranking.sorted(0, ranking.reach(draw.logprobs, one).first))
      if (int(result.top.size()) < draw.logprobs) result.top.emplace_back(id, logprob(id));
  }
}

}  // namespace

Sampled sample(const Kernels& kernels, const float* logits, const Draw& draw, const Edits* edits) {
  Sampled result{};
  result.token = draw.forced;
  if (draw.forced < 0)
    result.token =
        choose(kernels, edits ? edited(logits, draw.vocab, *edits).data() : logits, draw);
  if (draw.logprobs >= 0) score(kernels, logits, draw, result);
  return result;
}

}  // namespace baton
