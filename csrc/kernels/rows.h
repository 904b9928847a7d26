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

void layer_norm(const float* in, const float* scale, const float* bias, int count, float epsilon,
                float* out) {
  Sum sum;
  for (int i = 0; i < count; i += kBlock)
    for (int v = 0; v < kBlockVecs; ++v) sum.parts[v] += load(in + i + v * kLanes);
  const float mean = sum.total() / float(count);
  for (int i = 0; i < count; i += kLanes) store(out + i, load(in + i) - mean);
  const float inverse = inverse_rms(out, count, epsilon);
  for (int i = 0; i < count; i += kLanes) {
    const Vec scaled = load(out + i) * inverse * load(scale + i);
    store(out + i, bias ? scaled + load(bias + i) : scaled);
  }
}

// x * P(x), where P is the normal distribution function. That equals max(x, 0) - |x| * P(-|x|), and
// the polynomial is a fit to log2 P(-|x|). The absolute error is about 1e-6.
BATON_INLINE Vec gelu_erf(Vec x) {
  const Vec size = (Vec)((Bits)x & 0x7fffffffu);
  Vec power = size * -0.000491615051f + 0.0072239055f;
  power = ((power * size - 0.0522095022f) * size - 0.459531756f) * size - 1.15102275f;
  return larger(x, Vec{}) - size * exp2(power * size - 1.0f);
}

// x * sigmoid(y)
BATON_INLINE Vec times_sigmoid(Vec x, Vec y) { return x / (1.0f + exp2(y * -kLog2e)); }

BATON_INLINE Vec combine(Activation activation, Vec gate, Vec value) {
  if (activation == Activation::kSilu) return times_sigmoid(gate, gate) * value;
  if (activation == Activation::kGelu)  // (1 + tanh(y)) / 2 is sigmoid(2 * y)
    return times_sigmoid(gate, (gate + 0.044715f * gate * gate * gate) * 1.59576912f) * value;
  if (activation == Activation::kGeluErf) return gelu_erf(gate) * value;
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
