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

void normalise(const float* in, const float* norm, int count, float epsilon, float* out) {
  const float scale = inverse_rms(in, count, epsilon);
  for (int i = 0; i < count; i += kLanes) store(out + i, load(in + i) * scale * load(norm + i));
}

void write_kv(const Attention& op, const Span& span) {
  const int dim = op.head_dim, half = dim / 2;
  for (int t = 0; t < span.count; ++t) {
    const size_t row = span.row + t;
    float* qkv = op.qkv + row * op.qkv_width;
    for (int head = 0; head < op.heads + op.kv_heads; ++head) {
      float* values = qkv + head * dim;
      if (const float* norm = head < op.heads ? op.style.query_norm : op.style.key_norm)
        normalise(values, norm, dim, op.style.epsilon, values);
      rotate(values, values + half, op.rotary + row * dim, half);
    }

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

// The weights that one query gave to some keys. Their weighted values are kept beside it.
struct Weighed {
  float maximum;
  float total;
};

BATON_INLINE float score_scale(int dim) { return kLog2e / __builtin_sqrtf(float(dim)); }

// The keys of a block that one query sees.
struct Visible {
  int from, to;
};

// Turns `width` scores into weights.
BATON_INLINE Weighed weigh(float* scores, Visible seen, int width, float scale, Element* weights) {
  for (int i = 0; i < seen.from; ++i) scores[i] = -kInfinity;
  for (int i = seen.to; i < width; ++i) scores[i] = -kInfinity;
  const float maximum = block_maximum(scores, width);
  Sum sum;
  for (int i = 0; i < width; i += kBlock, weights += kBlock * kTileRows)
    for (int v = 0; v < kBlockVecs; ++v) {
      const Vec weight = round_bf16(rough_exp2((load(scores + i + v * kLanes) - maximum) * scale));
      sum.parts[v] += weight;
      put(weights + v * kLanes, weight);
    }
  return {maximum, sum.total()};
}

// One query's result, as its blocks are merged in order.
struct Result {
  float* values;
  Weighed all;

  BATON_INLINE void start(const Attention& op, const Queries& item, int query) {
    const size_t row = item.out_row + query / item.heads;
    values = op.out + (row * op.heads + item.head + query % item.heads) * op.head_dim;
    all = {-kInfinity, 0.0f};
    for (int i = 0; i < op.head_dim; i += kLanes) store(values + i, Vec{});
  }

  BATON_INLINE void merge(Weighed block, const float* block_values, int dim, float scale) {
    const float maximum = larger(block.maximum, all.maximum);
    const Vec shares = exp2((Vec{all.maximum, block.maximum} - maximum) * scale);
    all = {maximum, all.total * shares[0] + block.total * shares[1]};
    for (int i = 0; i < dim; i += kLanes)
      store(values + i, load(values + i) * shares[0] + load(block_values + i) * shares[1]);
  }

  BATON_INLINE void finish(int dim) {
    const float inverse = 1.0f / all.total;
    for (int i = 0; i < dim; i += kLanes) store(values + i, load(values + i) * inverse);
  }
};

constexpr int kBlockPages = kKeyBlock / kPageTokens;

// Where a block's keys and values are. Beyond the span's end, its last page is repeated.
struct BlockPages {
  const Word* keys[kBlockPages];
  const Word* values[kBlockPages];

  BATON_INLINE BlockPages(const Attention& op, const Queries& item, int block) {
    const int kv_head = item.head / (op.heads / op.kv_heads);
    const int last = (item.span.position + item.span.count - 1) / kPageTokens;
    for (int p = 0; p < kBlockPages; ++p) {
      const int page = item.span.pages[smaller(block * kBlockPages + p, last)];
      keys[p] = keys_of(op, page, kv_head);
      values[p] = values_of(op, page, kv_head);
    }
  }
};

void attend(const Attention& op, const Queries& item, const Queries& next) {
  const Span& span = item.span;
  const int dim = op.head_dim;
  const int rows = span.count * item.heads;  // query r is token r / heads, head r % heads
  const float scale = score_scale(dim);

  alignas(64) Element queries[kMaxQueries * kMaxHeadDim];
  Result results[kMaxQueries];
  int lengths[kMaxQueries];
  for (int r = 0; r < rows; ++r) {
    const int token = r / item.heads, head = item.head + r % item.heads;
    const float* query = op.qkv + size_t(span.row + token) * op.qkv_width + head * dim;
    for (int i = 0; i < dim; i += kLanes)
      put(queries + tiled(r, i, dim), round_bf16(load(query + i)));
    lengths[r] = span.position + token + 1;
    if (!item.partials) results[r].start(op, item, r);
  }

  const int end = item.partials ? item.block + 1 : key_blocks(span);
  for (int block = item.block; block < end; ++block) {
    const BlockPages pages(op, item, block);
    const bool last = block + 1 == end;
    const BlockPages upcoming(op, last ? next : item, last ? next.block : block + 1);
    const auto within = [&](int key) {
      return larger(0, smaller(kKeyBlock, key - block * kKeyBlock));
    };
    const auto visible_to = [&](int r) {
      return Visible{within(first_key(lengths[r] - 1, op.style.window)), within(lengths[r])};
    };
    for (int first = 0; first < rows; first += kTileRows) {
      const int tile_rows = smaller(kTileRows, rows - first);
      const int page_count = (visible_to(first + tile_rows - 1).to + kPageTokens - 1) / kPageTokens;
      if (page_count == 0) continue;

      // The first tile fetches values while it reads keys, and the next keys while it reads values.
      alignas(64) float scores[kTileRows][kKeyBlock];
      for (int p = 0; p < page_count; ++p) {
        Ahead ahead{pages.keys[0], 0, 0, first == 0 ? pages.values + p : nullptr};
        product(tile_rows, kPageTokens, queries + tiled(first, 0, dim),
                {pages.keys + p, 1, dim, kPageTokens, kPageTokens * kPlanes},
                scores[0] + p * kPageTokens, kKeyBlock, ahead);
      }

      alignas(64) Element weights[kTileRows * kKeyBlock];
      Weighed weighed[kTileRows];
      for (int r = 0; r < tile_rows; ++r)
        weighed[r] = weigh(scores[r], visible_to(first + r), page_count * kPageTokens, scale,
                           weights + r * kBlock);

      alignas(64) float mixed[kTileRows][kMaxHeadDim];
      Ahead ahead{pages.keys[0], 0, 0, first == 0 ? upcoming.keys : nullptr};
      product(tile_rows, dim, weights,
              {pages.values, page_count, kPageTokens, size_t(dim), size_t(dim) * kPlanes}, mixed[0],
              kMaxHeadDim, ahead);

      for (int r = 0; r < tile_rows; ++r) {
        if (item.partials) {
          float* partial = item.partials + size_t(block * rows + first + r) * partial_floats(dim);
          __builtin_memcpy(partial, mixed[r], dim * sizeof(float));
          store(partial + dim, weighed[r]);
        } else if (const Visible seen = visible_to(first + r); seen.from < seen.to) {
          results[first + r].merge(weighed[r], mixed[r], dim, scale);
        }
      }
    }
  }
  if (!item.partials)
    for (int r = 0; r < rows; ++r) results[r].finish(dim);
}

// Only for a span of one token, whose queries all see the same blocks.
void merge_partials(const Attention& op, const Queries& item) {
  const int dim = op.head_dim;
  for (int r = 0; r < item.heads; ++r) {
    Result result;
    result.start(op, item, r);
    for (int block = item.block; block < key_blocks(item.span); ++block) {
      const float* partial = item.partials + size_t(block * item.heads + r) * partial_floats(dim);
      result.merge(load<Weighed>(partial + dim), partial, dim, score_scale(dim));
    }
    result.finish(dim);
  }
}

}  // namespace
}  // namespace baton
