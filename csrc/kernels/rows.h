// Norms and activations, which work on one row at a time.
#pragma once

#include "vec.h"

namespace baton {
namespace {

void normalise(const float* in, const float* norm, int count, float epsilon, float* out) {
  const float scale = inverse_rms(in, count, epsilon);
  for (int i = 0; i < count; i += kLanes)
    store(out + i, norm ? load(in + i) * scale * load(norm + i) : load(in + i) * scale);
}

// x * sigmoid(y)
BATON_INLINE Vec times_sigmoid(Vec x, Vec y) { return x / (1.0f + exp2(y * -kLog2e)); }

BATON_INLINE Vec combine(Activation activation, Vec gate, Vec value) {
  if (activation == Activation::kSilu) return times_sigmoid(gate, gate) * value;
  if (activation == Activation::kGelu)  // (1 + tanh(y)) / 2 is sigmoid(2 * y)
    return times_sigmoid(gate, (gate + 0.044715f * gate * gate * gate) * 1.59576912f) * value;
  if (activation == Activation::kSigmoid) return times_sigmoid(value, gate);
  gate = smaller(gate, splat(7));
  return times_sigmoid(gate, gate * 1.702f) * (larger(smaller(value, splat(7)), splat(-7)) + 1.0f);
}

void gate(Activation activation, const float* gates, bool single, float* values, int count) {
  for (int i = 0; i < count; i += kLanes)
    store(values + i,
          combine(activation, single ? splat(*gates) : load(gates + i), load(values + i)));
}

void softcap(float* values, int count, float cap) {
  for (int i = 0; i < count; i += kLanes)
    store(values + i, times_sigmoid(splat(2 * cap), load(values + i) * (2 / cap)) - cap);
}

}  // namespace
}  // namespace baton
