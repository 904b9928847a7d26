// The values that the attention kernels work on, and those kernels' entry points.
#pragma once

#include "kernels.h"

namespace baton {

constexpr int kPageTokens = 32;
constexpr int kKeyBlock = 256;  // keys that share one softmax maximum, by absolute position
constexpr int kMaxHeadDim = 512;
constexpr int kMaxQueries = 72;  // query rows in one item of attention

// One layer of the KV pool. A page is [layer][K or V][head]. A head is pairs of bf16 or of int8:
// [dim / 2][token] for keys, and [token / 2][dim] for values. In int8, an fp32 scale for each token
// follows. "Formats" in docs/architecture.md has the details.
struct KvLayer {
  Word* data;  // this layer's part of page 0
  size_t page_words;
  bool int8;
};

// The size of one head's keys in a page, or of its values.
static constexpr int head_words(int head_dim, bool int8) {
  return kPageTokens * (int8 ? head_dim / 4 + 1 : head_dim / 2);
}

struct AttentionStyle {
  int window = 0;  // how many keys a query sees, its own included; 0 is all
  // RMSNorm weights for each head of the queries and of the keys, or null.
  const float* query_norm = nullptr;
  const float* key_norm = nullptr;
  float epsilon = 0;
  float scale = 0;               // of the scores; 0 is 1 / sqrt(head_dim)
  const float* sinks = nullptr;  // one more score for each head, whose value is zero
  int rotary_dims = 0;           // how many of a head's first dimensions are rotated
  bool value_norm = false;       // RMSNorm for each head of the values, with no weights
  bool shares_kv = false;        // the input is only queries, and nothing is written
  int ahead = 0;                 // if not 0, the most keys after its own that a query sees
};

struct Attention {
  int heads;
  int kv_heads;
  int head_dim;
  KvLayer kv;
  float* qkv;  // [row][qkv_width]: queries, keys, values
  int qkv_width;
  const float* rotary;  // [row][rotary_dims]: cosines, then sines
  float* out;           // [row][heads * head_dim]
  AttentionStyle style;
};

// Consecutive tokens of one sequence.
struct Span {
  int row;
  int count;
  int position;
  const int32_t* pages = nullptr;  // the layer's page table
  int first_page = 0;              // the number, within the sequence, of the table's first page
  int sees_to = 0;  // if not 0, each token sees the keys before this position, later ones too
};

// The first key that the token at `position` sees.
static constexpr int first_key(int position, int window) {
  return window && position >= window ? position + 1 - window : 0;
}

static constexpr int keys_seen(const Span& span) {
  return span.sees_to ? span.sees_to : span.position + span.count;
}

static constexpr int key_blocks(const Span& span) {
  return (keys_seen(span) + kKeyBlock - 1) / kKeyBlock;
}

// One item of attention: a span's tokens, with `heads` query heads that share a KV head.
struct Queries {
  Span span;
  int head;
  int heads;
  int out_row;
  int block;  // of keys: the first that it sees, or with `partials` the only one
  // A long context can be shared among threads. Each block of keys then leaves its result in
  // `partials`, as [block][query][partial_floats], to be merged afterwards.
  float* partials = nullptr;
};

static constexpr int partial_floats(int head_dim) { return head_dim + kBlock; }

// For one type of KV.
struct AttentionKernels {
  // Rotates queries and keys, and writes keys and values to their pages.
  void (*write_kv)(const Attention&, const Span&, int kv_head);
  // `next` is what this thread will probably do afterwards, so that its keys can be fetched.
  void (*attend)(const Attention&, const Queries&, const Queries& next);
  void (*merge_partials)(const Attention&, const Queries&);
};

}  // namespace baton
