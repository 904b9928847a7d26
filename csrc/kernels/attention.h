// Rotary positions, the KV write, and paged grouped-query attention.
//
// A query takes its keys in blocks of kKeyBlock by absolute position. Each block is reduced by
// itself, and then merged into the running result. Keys that a query may not see get a weight of
// exactly zero, so it does not matter how many of them the rest of its tile brings along. That
// needs their values to be finite, which is why a page's values are cleared with its first token.
#pragma once

#include "tile.h"

namespace baton {
namespace {

BATON_INLINE size_t head_pairs(const Attention& op) { return kPageTokens * op.head_dim / 2; }

BATON_INLINE Word* keys_of(const Attention& op, int page, int kv_head) {
  return op.layer + page * op.page_pairs + kv_head * head_pairs(op);
}

BATON_INLINE Word* values_of(const Attention& op, int page, int kv_head) {
  return keys_of(op, page, op.kv_heads + kv_head);
}

BATON_INLINE void rotate(float* __restrict low, float* __restrict high, const float* cosines,
                         int half) {
  for (int i = 0; i < half; ++i) {
    const float a = low[i], b = high[i], cosine = cosines[i], sine = cosines[half + i];
    low[i] = a * cosine - b * sine;
    high[i] = b * cosine + a * sine;
  }
}

void write_kv(const Attention& op, const Span& span) {
  const int dim = op.head_dim, half = dim / 2;
  for (int t = 0; t < span.count; ++t) {
    const size_t row = span.row + t;
    float* qkv = op.qkv + row * op.qkv_width;
    for (int head = 0; head < op.heads + op.kv_heads; ++head)
      rotate(qkv + head * dim, qkv + head * dim + half, op.rotary + row * dim, half);

    const int page = span.pages[(span.position + t) / kPageTokens];
    const int slot = (span.position + t) % kPageTokens;
    for (int head = 0; head < op.kv_heads; ++head) {
      const float* key = qkv + (op.heads + head) * dim;
      const float* value = key + op.kv_heads * dim;
      Word* keys = keys_of(op, page, head) + slot;
      Word* values = values_of(op, page, head);
      if (slot == 0) __builtin_memset(values, 0, head_pairs(op) * sizeof(Word));
      values += slot / 2 * dim;
      for (int i = 0; i < dim; i += kLanes) {
        const Bits k = (Bits)round_bf16(load(key + i));
        BATON_UNROLL
        for (int lane = 0; lane < kLanes; lane += 2)
          keys[(i + lane) / 2 * kPageTokens] = k[lane] >> 16 | k[lane + 1];
        const Bits v = (Bits)round_bf16(load(value + i));
        store(values + i, slot % 2 ? (load<Bits>(values + i) & 0xffffu) | v : v >> 16);
      }
    }
  }
}

// What one query has gathered from the keys so far; the weighted values are kept beside it.
struct Gathered {
  float maximum;
  float total;
};

// Turns `width` scores, of which `visible` count, into weights.
BATON_INLINE Gathered weigh(float* scores, int visible, int width, float scale, Element* weights) {
  for (int i = visible; i < width; ++i) scores[i] = -kInfinity;
  const float maximum = block_maximum(scores, width);
  Sum sum;
  for (int i = 0; i < width; i += kBlock, weights += kBlock * kTileRows)
    for (int v = 0; v < kBlockVecs; ++v) {
      const Vec weight = round_bf16(exp2((load(scores + i + v * kLanes) - maximum) * scale));
      sum.parts[v] += weight;
      put(weights + v * kLanes, weight);
    }
  return {maximum, sum.total()};
}

BATON_INLINE void merge(Gathered& all, float* values, Gathered block, const float* block_values,
                        int dim, float scale) {
  const float fade = exp2(splat(-__builtin_fabsf(all.maximum - block.maximum) * scale))[0];
  const bool higher = block.maximum > all.maximum;
  const float old_share = higher ? fade : 1.0f, new_share = higher ? 1.0f : fade;
  all = {higher ? block.maximum : all.maximum, all.total * old_share + block.total * new_share};
  for (int i = 0; i < dim; i += kLanes)
    store(values + i, load(values + i) * old_share + load(block_values + i) * new_share);
}

void attend(const Attention& op, const Span& span, int head, int count, int out_row) {
  const int dim = op.head_dim, kv_head = head / (op.heads / op.kv_heads);
  const int rows = span.count * count;  // query r is token r / count, head r % count
  const float scale = kLog2e / __builtin_sqrtf(float(dim));
  const auto out_of = [&](int r) {
    return op.out + (size_t(out_row + r / count) * op.heads + head + r % count) * dim;
  };

  alignas(64) Element queries[kMaxQueries * kMaxHeadDim];
  Gathered gathered[kMaxQueries];
  for (int r = 0; r < rows; ++r) {
    const float* query =
        op.qkv + size_t(span.row + r / count) * op.qkv_width + (head + r % count) * dim;
    for (int i = 0; i < dim; i += kLanes)
      put(queries + tiled(r, i, dim), round_bf16(load(query + i)));
    __builtin_memset(out_of(r), 0, dim * sizeof(float));
    gathered[r] = {-kInfinity, 0.0f};
  }

  const int length = span.position + span.count;
  for (int start = 0; start < length; start += kKeyBlock) {
    const int32_t* pages = span.pages + start / kPageTokens;
    const auto visible_to = [&](int r) {
      return smaller(kKeyBlock, span.position + r / count + 1 - start);
    };
    for (int first = 0; first < rows; first += kTileRows) {
      const int tile_rows = smaller(kTileRows, rows - first);
      const int page_count = (visible_to(first + tile_rows - 1) + kPageTokens - 1) / kPageTokens;
      if (page_count <= 0) continue;

      alignas(64) float scores[kTileRows][kKeyBlock];
      const Word* values[kKeyBlock / kPageTokens];
      for (int p = 0; p < page_count; ++p) {
        const Word* keys = keys_of(op, pages[p], kv_head);
        values[p] = values_of(op, pages[p], kv_head);
        Ahead ahead{reinterpret_cast<const char*>(values[p]), is_wide(tile_rows) ? 128 : 64};
        product(tile_rows, kPageTokens, queries + tiled(first, 0, dim),
                {&keys, 1, dim, kPageTokens}, scores[0] + p * kPageTokens, kKeyBlock, ahead);
      }

      alignas(64) Element weights[kTileRows * kKeyBlock];
      Gathered block[kTileRows];
      for (int r = 0; r < tile_rows; ++r)
        block[r] = weigh(scores[r], larger(0, visible_to(first + r)), page_count * kPageTokens,
                         scale, weights + r * kBlock);

      alignas(64) float mixed[kTileRows][kMaxHeadDim];
      Ahead none{reinterpret_cast<const char*>(weights), 0};
      product(tile_rows, dim, weights, {values, page_count, kPageTokens, dim}, mixed[0],
              kMaxHeadDim, none);
      for (int r = 0; r < tile_rows; ++r)
        if (visible_to(first + r) > 0)
          merge(gathered[first + r], out_of(first + r), block[r], mixed[r], dim, scale);
    }
  }

  for (int r = 0; r < rows; ++r) {
    float* out = out_of(r);
    const float inverse = 1.0f / gathered[r].total;
    for (int i = 0; i < dim; i += kLanes) store(out + i, load(out + i) * inverse);
  }
}

}  // namespace
}  // namespace baton
