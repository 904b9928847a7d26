// Rotary positions, the KV write, and paged grouped-query attention.
//
// A query takes its keys in blocks of kKeyBlock by absolute position. Each block is reduced by
// itself, and then merged into the running result. Keys that a query may not see get a weight of
// exactly zero, so it does not matter how many of them the rest of its tile brings along.
//
// `Kv` is Bf16Kv or Int8Kv: how keys and values are stored, and the arithmetic that suits that.
#pragma once

#include "kv_bf16.h"
#include "kv_int8.h"
#include "rows.h"

namespace baton {
namespace {

BATON_INLINE Word* keys_of(const Attention& op, int page, int kv_head) {
  return op.kv.data + page * op.kv.page_words + kv_head * head_words(op.head_dim, op.kv.int8);
}

BATON_INLINE Word* values_of(const Attention& op, int page, int kv_head) {
  return keys_of(op, page, op.kv_heads + kv_head);
}

// The pages behind a window are gone. Any other serves in their place, since its keys are hidden.
BATON_INLINE int page_at(const Span& span, int number) {
  return span.pages[larger(0, number - span.first_page)];
}

// For rows of activations, which are too far apart for the CPU to foresee.
BATON_INLINE void prefetch_floats(const float* values, int count) {
  for (int i = 0; i < count; i += kBlock) __builtin_prefetch(values + i);
}

BATON_INLINE void rotate(float* __restrict low, float* __restrict high, const float* cosines,
                         int half) {
  for (int i = 0; i < half; ++i) {
    const float a = low[i], b = high[i], cosine = cosines[i], sine = cosines[half + i];
    low[i] = a * cosine - b * sine;
    high[i] = b * cosine + a * sine;
  }
}

// For one KV head and its query heads. The span lies within one page.
template <class Kv>
void write_kv(const Attention& op, const Span& span, int kv_head) {
  const int dim = op.head_dim, half = dim / 2, group = op.heads / op.kv_heads;
  const int turned = op.style.rotary_dims, page = page_at(span, span.position / kPageTokens);
  Word *keys = keys_of(op, page, kv_head), *values = values_of(op, page, kv_head);
  // A key touches a cache line for each pair. Stores would wait for those lines one by one.
  const int first_slot = span.position % kPageTokens;
  for (int i = 0; i < half; ++i)
    __builtin_prefetch(reinterpret_cast<typename Kv::Pair*>(keys) + i * kPageTokens + first_slot);
  for (int t = 0; t < span.count; ++t) {
    const size_t row = span.row + t;
    float* qkv = op.qkv + row * op.qkv_width;
    float *queries = qkv + kv_head * group * dim, *key = qkv + (op.heads + kv_head) * dim;
    float* value = key + op.kv_heads * dim;
    if (t + 1 < span.count) {
      prefetch_floats(queries + op.qkv_width, group * dim);
      prefetch_floats(key + op.qkv_width, dim);
      prefetch_floats(value + op.qkv_width, dim);
    }
    const auto place = [&](float* head, const float* norm) {
      if (norm) normalise(head, norm, dim, op.style.epsilon, head);
      rotate(head, head + turned / 2, op.rotary + row * turned, turned / 2);
    };
    for (int head = 0; head < group; ++head) place(queries + head * dim, op.style.query_norm);
    if (op.style.shares_kv) continue;
    place(key, op.style.key_norm);
    if (op.style.value_norm) normalise(value, nullptr, dim, op.style.epsilon, value);
    Kv::write_key(key, dim, first_slot + t, keys);
    Kv::write_value(value, dim, first_slot + t, values);
  }
}

// Turns a dot product into a power of two.
BATON_INLINE float score_scale(const Attention& op) {
  return op.style.scale ? kLog2e * op.style.scale : kLog2e / __builtin_sqrtf(float(op.head_dim));
}

// One query's result, as its blocks are merged in order.
struct Result {
  float* values;
  float maximum, total;

  BATON_INLINE void start(const Attention& op, const Queries& item, int query) {
    const size_t row = item.out_row + query / item.heads;
    const int head = item.head + query % item.heads;
    values = op.out + (row * op.heads + head) * op.head_dim;
    maximum = op.style.sinks ? op.style.sinks[head] * kLog2e / score_scale(op) : -kInfinity;
    total = op.style.sinks ? 1 : 0;
    for (int i = 0; i < op.head_dim; i += kLanes) store(values + i, Vec{});
  }

  BATON_INLINE void merge(Weighed block, const float* block_values, int dim, float scale) {
    const Vec maxima{maximum, block.maximum};
    maximum = larger(block.maximum, maximum);
    const Vec shares = exp2((maxima - maximum) * scale);
    total = total * shares[0] + block.total * shares[1];
    const float share = shares[1] * block.unit;
    for (int i = 0; i < dim; i += kLanes)
      store(values + i, load(values + i) * shares[0] + load(block_values + i) * share);
  }

  BATON_INLINE void finish(int dim) {
    const float inverse = 1.0f / total;
    for (int i = 0; i < dim; i += kLanes) store(values + i, load(values + i) * inverse);
  }
};

BATON_INLINE BlockPages pages_of(const Attention& op, const Queries& item, int block) {
  const int kv_head = item.head / (op.heads / op.kv_heads), first = block * kBlockPages;
  const int last = (keys_seen(item.span) - 1) / kPageTokens;
  BlockPages pages;
  pages.count = smaller(kBlockPages, last + 1 - first);
  for (int p = 0; p < kBlockPages; ++p) {
    const int page = page_at(item.span, smaller(first + p, last));
    pages.heads[p][0] = keys_of(op, page, kv_head);
    pages.heads[p][1] = values_of(op, page, kv_head);
  }
  return pages;
}

template <class Kv>
void attend(const Attention& op, const Queries& item, const Queries& next) {
  const Span& span = item.span;
  const int dim = op.head_dim;
  const int rows = span.count * item.heads;  // query r is token r / heads, head r % heads
  const float scale = score_scale(op);

  alignas(64) typename Kv::Left queries[kMaxQueries][kRowStride];
  float query_scales[kMaxQueries];
  Result results[kMaxQueries];
  int positions[kMaxQueries];
  for (int r = 0; r < rows; ++r) {
    const int token = r / item.heads, head = item.head + r % item.heads;
    const float* query = op.qkv + size_t(span.row + token) * op.qkv_width + head * dim;
    query_scales[r] = Kv::put_query(query, dim, queries[r]);
    positions[r] = span.position + token;
    if (!item.partials) results[r].start(op, item, r);
  }

  for (size_t token = 0; token < size_t(next.span.count); ++token) {
    const int first = next.head * dim, count = next.heads * dim;
    prefetch_floats(op.qkv + (next.span.row + token) * op.qkv_width + first, count);
    prefetch_floats(op.out + (next.out_row + token) * op.heads * dim + first, count);
  }

  const int end = item.partials ? item.block + 1 : key_blocks(span);
  BlockPages upcoming = pages_of(op, item, item.block);
  for (int block = item.block; block < end; ++block) {
    const BlockPages pages = upcoming;
    upcoming = block + 1 < end ? pages_of(op, item, block + 1) : pages_of(op, next, next.block);
    Prefetcher prefetcher(upcoming, head_words(dim, op.kv.int8));
    const auto within = [&](int key) {
      return larger(0, smaller(kKeyBlock, key - block * kKeyBlock));
    };
    const auto visible_to = [&](int r) {
      const int next_key = positions[r] + 1, last = larger(next_key, span.sees_to);
      return Visible{within(first_key(positions[r], op.style.window)),
                     within(op.style.ahead ? smaller(last, next_key + op.style.ahead) : last)};
    };
    for (int first = 0; first < rows; first += kTileRows) {
      const int tile_rows = smaller(kTileRows, rows - first);
      const int page_count = (visible_to(first + tile_rows - 1).to + kPageTokens - 1) / kPageTokens;
      if (page_count == 0) continue;

      alignas(64) float scores[kTileRows][kRowStride];
      for (int p = 0; p < page_count; ++p)
        times_pages<Kv>(tile_rows, queries[first], {&pages.heads[p][0], 1, dim / 2, kPageTokens},
                        scores[0] + p * kPageTokens, prefetcher);

      alignas(64) typename Kv::Left weights[kTileRows][kRowStride];
      Weighed weighed[kTileRows];
      for (int r = 0; r < tile_rows; ++r)
        weighed[r] =
            Kv::weigh({scores[r], page_count, visible_to(first + r), query_scales[first + r]},
                      pages, dim, scale, weights[r]);

      alignas(64) float mixed[kTileRows][kRowStride];
      times_pages<Kv>(tile_rows, weights[0], {&pages.heads[0][1], page_count, kPageTokens / 2, dim},
                      mixed[0], prefetcher);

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
    prefetcher.finish();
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
      result.merge(load<Weighed>(partial + dim), partial, dim, score_scale(op));
    }
    result.finish(dim);
  }
}

template <class Kv>
constexpr AttentionKernels kAttention = {write_kv<Kv>, attend<Kv>, merge_partials};

}  // namespace
}  // namespace baton
