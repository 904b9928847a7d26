// Reads the input of a product.
#pragma once

#include "tile.h"

namespace baton {
namespace {

// One row of the input, normalised if the layer asks for that.
struct Input {
  const float* values;
  const float* norm;
  const int32_t* order;
  int depth;
  float scale;

  BATON_INLINE Input(const Linear& op, int row)
      : values(op.in + size_t(op.picks ? op.picks[row] : row) * op.weights.depth),
        norm(op.norm),
        order(op.weights.order),
        depth(op.weights.depth),
        scale(norm ? inverse_rms(values, depth, op.epsilon) : 1.0f) {}

  BATON_INLINE Vec at(int k) const {
    return norm ? load(values + k) * scale * load(norm + k) : load(values + k);
  }

  // In the order that the weights are stored in, and with zeros after the end.
  BATON_INLINE Vec padded(int k) const { return k >= depth ? Vec{} : order ? gathered(k) : at(k); }

  BATON_APART Vec gathered(int k) const {
    Vec x;
    for (int lane = 0; lane < kLanes; ++lane) {
      const int from = order[k + lane];
      x[lane] = norm ? values[from] * scale * norm[from] : values[from];
    }
    return x;
  }
};

// Rounds a row to bf16, and writes it into a tile of the left side.
BATON_INLINE void put_row(const Input& input, Element* to) {
  for (int k = 0; k < input.depth; k += kBlock, to += kBlock * kTileRows)
    for (int i = 0; i < kBlock; i += kLanes) put(to + i, round_bf16(input.at(k + i)));
}

}  // namespace
}  // namespace baton
