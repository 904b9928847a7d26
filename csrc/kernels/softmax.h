// The passes over a whole vocabulary that sampling needs.
#pragma once

#include "vec.h"

namespace baton {
namespace {

float maximum(const float* values, int count) {
  const int whole = count / kBlock * kBlock;
  float best = block_maximum(values, whole);
  for (int i = whole; i < count; ++i) best = larger(values[i], best);
  return best;
}

float exponentiate(const float* values, int count, float shift, float scale, float* out) {
  Sum sum;
  const auto block = [&](const float* from, float* to) {
    for (int v = 0; v < kBlockVecs; ++v) {
      const Vec power = exp2((load(from + v * kLanes) - shift) * scale);
      sum.parts[v] += power;
      store(to + v * kLanes, power);
    }
  };
  int i = 0;
  for (; i + kBlock <= count; i += kBlock) block(values + i, out + i);
  if (i < count) {
    float tail[kBlock];
    for (int j = 0; j < kBlock; ++j) tail[j] = i + j < count ? values[i + j] : -kInfinity;
    block(tail, out + i);
  }
  return sum.total();
}

}  // namespace
}  // namespace baton
