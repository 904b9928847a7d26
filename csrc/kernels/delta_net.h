// Gated DeltaNet: a short causal convolution, and then a matrix of state that each token updates.
//
// A prompt goes through the same recurrence as a decoded token, one token at a time, and the state
// stays in fp32. So the result does not depend on where a chunk ends.
#pragma once

#include "rows.h"

namespace baton {
namespace {

// Replaces some channels of one token with SiLU of their convolution. `history` has their earlier
// inputs, oldest first, and takes in this one.
BATON_INLINE void convolve(float* values, int count, int width, const float* weights,
                           int weights_stride, float* history, int history_stride) {
  for (int i = 0; i < count; i += kLanes) {
    Vec sum{};
    for (int tap = 0; tap < width; ++tap) {
      const Vec input = load(tap + 1 < width ? history + tap * history_stride + i : values + i);
      sum += input * load(weights + tap * weights_stride + i);
      if (tap > 0) store(history + (tap - 1) * history_stride + i, input);
    }
    store(values + i, times_sigmoid(sum, sum));
  }
}

// Gives a vector the length `length`.
BATON_INLINE void l2_normalise(float* values, int count, float length) {
  const float scale =
      inverse_rms(values, count, 1e-6f / float(count)) * length / __builtin_sqrtf(float(count));
  for (int i = 0; i < count; i += kLanes) store(values + i, load(values + i) * scale);
}

BATON_INLINE float exp(float x) { return exp2(splat(x * kLog2e))[0]; }

// log(1 + exp(x)). The C library's logarithm would give different bits on different hosts.
BATON_INLINE float softplus(float x) {
  const float small = exp(-__builtin_fabsf(x)), z = small / (2 + small);
  float series = 0;  // log(1 + small) is 2 * atanh(z)
  for (int power = 15; power > 0; power -= 2) series = series * z * z + 1.0f / float(power);
  return larger(x, 0.0f) + 2 * z * series;
}

// Takes all the tokens through some columns of one value head's state, which stay in the L1 cache.
// By now `rows.steps` holds each token's decay.
template <int kColumns>
BATON_APART void recur(const DeltaNet& net, const DeltaRows& rows, int head, int column,
                       float* state) {
  constexpr int kVecs = kColumns / kLanes;
  const int dim = net.key_dim, stride = net.value_dim, keys = net.key_heads * dim;
  const int key_head = head / (net.value_heads / net.key_heads), first = head * stride + column;
  state += column;
  for (size_t row = 0; row < size_t(rows.count); ++row) {
    const float* qkv = rows.qkv + row * rows.qkv_width;
    const float *query = qkv + key_head * dim, *key = query + keys, *value = qkv + 2 * keys + first;
    const float beta = rows.betas[row * rows.gates_width + head];
    const float decay = rows.steps[row * rows.gates_width + head];

    Vec recalled[kVecs] = {}, deltas[kVecs], results[kVecs] = {};
    for (int k = 0; k < dim; ++k) {
      BATON_UNROLL
      for (int v = 0; v < kVecs; ++v)
        recalled[v] = fused(load(state + k * stride + v * kLanes), splat(key[k]), recalled[v]);
    }
    BATON_UNROLL
    for (int v = 0; v < kVecs; ++v)
      deltas[v] = (load(value + v * kLanes) - recalled[v] * decay) * beta;
    for (int k = 0; k < dim; ++k) {
      const Vec key_k = splat(key[k]), query_k = splat(query[k]);
      BATON_UNROLL
      for (int v = 0; v < kVecs; ++v) {
        float* at = state + k * stride + v * kLanes;
        const Vec updated = fused(key_k, deltas[v], load(at) * decay);
        store(at, updated);
        results[v] = fused(updated, query_k, results[v]);
      }
    }
    BATON_UNROLL
    for (int v = 0; v < kVecs; ++v)
      store(rows.out + row * net.value_heads * stride + first + v * kLanes, results[v]);
  }
}

void delta_net(const DeltaNet& net, const DeltaRows& rows, int key_head, float* state) {
  const int group = net.value_heads / net.key_heads, dim = net.key_dim;
  const int widths[3] = {dim, dim, group * net.value_dim};  // of this key head's channels
  float* const history = state + dim * widths[2];
  for (size_t row = 0; row < size_t(rows.count); ++row) {
    for (int part = 0; part < 3; ++part) {
      const int own = key_head * widths[part];
      float* values = rows.qkv + row * rows.qkv_width + part * net.key_heads * dim + own;
      convolve(values, widths[part], net.conv_width, net.conv[part] + own,
               net.key_heads * widths[part], history + part * dim, 2 * dim + widths[2]);
      if (part < 2) l2_normalise(values, dim, part == 0 ? 1 / __builtin_sqrtf(float(dim)) : 1);
    }
    for (int head = key_head * group; head < (key_head + 1) * group; ++head) {
      float& beta = rows.betas[row * rows.gates_width + head];
      float& step = rows.steps[row * rows.gates_width + head];
      beta = 1 / (1 + exp(-beta));
      step = exp(-exp(net.log_rates[head]) * softplus(step + net.step_biases[head]));
    }
  }
  for (int i = 0; i < group; ++i, state += dim * net.value_dim) {
    int column = 0;
    for (; column + 4 * kLanes <= net.value_dim; column += 4 * kLanes)
      recur<4 * kLanes>(net, rows, key_head * group + i, column, state);
    for (; column < net.value_dim; column += kBlock)
      recur<kBlock>(net, rows, key_head * group + i, column, state);
  }
}

}  // namespace
}  // namespace baton
