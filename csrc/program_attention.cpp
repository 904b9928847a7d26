// Divides a layer's attention into items, and shares them out among the threads.
#include <algorithm>
#include <numeric>
#include <utility>

#include "program.h"

namespace baton {
namespace {

// With fewer items than this, threads would stand idle while the last ones finish.
constexpr int kItemsPerThread = 8;

Span part_of(Span span, int from, int count) {
  span.row += from;
  span.position += from;
  span.count = std::min(count, span.count - from);
  return span;
}

// Cuts a span where a bidirectional run starts or ends, and lets each part see to its run's end.
std::vector<Span> cut_at_runs(Span span, const Batch& batch) {
  std::vector<Span> parts;
  for (const auto& [first, count] : batch.bidirectional) {
    if (first + count <= span.row || first >= span.row + span.count) continue;
    const int start = std::max(0, first - span.row), stop = first + count - span.row;
    parts.push_back(part_of(span, 0, start));
    parts.push_back(part_of(span, start, stop - start));
    parts.back().sees_to = span.position + stop;
    span = part_of(span, stop, span.count);
  }
  parts.push_back(span);
  return parts;
}

// The rotary table's rows for the wanted tokens alone.
const float* wanted_rotary(const float* rotary, size_t width, const Batch& batch,
                           Scratch& scratch) {
  float* kept = static_cast<float*>(scratch.reserve(batch.tokens.size() * width * sizeof(float)));
  float* to = kept;
  for (const Chunk& chunk : batch.chunks) {
    const float* end = rotary + (chunk.span.row + chunk.span.count) * width;
    to = std::copy(end - chunk.wanted * width, end, to);
  }
  return kept;
}

// Where items are few, replaces each that decodes a long context with one for each block of its
// keys. Returns those that were replaced.
std::vector<Queries> split_by_keys(std::vector<Queries>& items, int head_dim, int threads,
                                   Scratch& scratch) {
  if (threads == 1 || int(items.size()) >= kItemsPerThread * threads) return {};
  const auto floats_of = [&](const Queries& item) -> size_t {
    const int blocks = key_blocks(item.span);
    return item.span.count == 1 && blocks > 1 ? blocks * item.heads * partial_floats(head_dim) : 0;
  };
  size_t floats = 0;
  for (const Queries& item : items) floats += floats_of(item);
  if (floats == 0) return {};

  float* partials = static_cast<float*>(scratch.reserve(floats * sizeof(float)));
  std::vector<Queries> split;
  for (Queries item : std::exchange(items, {})) {
    if (floats_of(item) == 0) {
      items.push_back(item);
      continue;
    }
    item.partials = std::exchange(partials, partials + floats_of(item));
    split.push_back(item);
    for (; item.block < key_blocks(item.span); ++item.block) items.push_back(item);
  }
  return split;
}

}  // namespace

Rows Program::execute(const AttentionOp& op, const Batch& batch) {
  const int group = op.heads / op.kv_heads;
  const int heads = std::min(group, kMaxQueries), tokens = kMaxQueries / heads;
  std::vector<Span> writes;
  std::vector<Queries> items;
  int out_rows = 0;
  for (const Chunk& chunk : batch.chunks) {
    Span span = chunk.span;
    span.pages = chunk.tables[op.table];
    span.first_page = first_key(span.position, op.style.window) / kPageTokens;
    Span asking = op.wanted_only ? part_of(span, span.count - chunk.wanted, chunk.wanted) : span;
    std::vector<Span> parts = cut_at_runs(asking, batch);
    if (op.style.shares_kv) {  // the input has only the wanted rows
      for (Span& part : parts) part.row += out_rows - asking.row;
      asking.row = out_rows;
      span = asking;
    }
    // One thread writes all of a page's head, because neighbouring tokens share words.
    for (int from = 0; from < span.count; from += writes.back().count)
      writes.push_back(part_of(span, from, kPageTokens - (span.position + from) % kPageTokens));
    for (int head = 0; head < op.heads;) {
      const int count = std::min(heads, group - head % group);
      for (const Span& part : parts)
        for (int from = 0; from < part.count; from += tokens) {
          const Span own = part_of(part, from, tokens);
          const int block = first_key(own.position, op.style.window) / kKeyBlock;
          items.push_back({own, head, count, out_rows + own.row - asking.row, block});
        }
      head += count;
    }
    out_rows += asking.count;
  }

  const Rows in = buffers_[op.in].rows;
  const Rows out = resize(op.out, out_rows);
  const float* rotary = batch.rotary + op.rope_start * batch.tokens.size();
  if (op.style.shares_kv) rotary = wanted_rotary(rotary, op.style.rotary_dims, batch, rotary_);
  const Attention attention{op.heads, op.kv_heads, op.head_dim, op.kv,   in.data,
                            in.width, rotary,      out.data,    op.style};
  const AttentionKernels& kernels = *(op.kv.int8 ? kernels_.int8_kv : kernels_.bf16_kv);
  pool_.each(int(writes.size()) * op.kv_heads,
             [&](int i) { kernels.write_kv(attention, writes[i / op.kv_heads], i % op.kv_heads); });
  const std::vector<Queries> split = split_by_keys(items, op.head_dim, pool_.threads(), operand_);
  pool_.each(int(items.size()), [&](size_t i) {
    kernels.attend(attention, items[i], items[std::min(i + 1, items.size() - 1)]);
  });
  pool_.each(int(split.size()), [&](int i) { kernels.merge_partials(attention, split[i]); });
  return out;
}

// Keys and values go into pages that last only for this layer, for the paged kernels to read.
Rows Program::execute(const BidirectionalOp& op, const Batch& batch) {
  const AttentionStyle style{
      .window = op.window ? op.window + 1 : 0, .rotary_dims = op.rotary_dims, .ahead = op.window};
  std::vector<int32_t> table(batch.chunks.size() + batch.tokens.size() / kPageTokens);
  std::iota(table.begin(), table.end(), 0);
  std::vector<Span> writes;  // one for each page
  std::vector<Queries> items;
  int out_rows = 0;
  for (const Chunk& chunk : batch.chunks) {
    const Span span{chunk.span.row, chunk.span.count, 0, &table[writes.size()]};
    for (int from = 0; from < span.count; from += kPageTokens)
      writes.push_back(part_of(span, from, kPageTokens));
    const Span asking = op.wanted_only ? part_of(span, chunk.first_wanted(), chunk.wanted) : span;
    for (int from = 0; from < asking.count; from += kMaxQueries) {
      Span own = part_of(asking, from, kMaxQueries);
      own.sees_to = span.count;
      if (op.window) own.sees_to = std::min(span.count, own.position + own.count + op.window);
      const int block = first_key(own.position, style.window) / kKeyBlock;
      for (int head = 0; head < op.heads; ++head)
        items.push_back({own, head, 1, out_rows + from, block});
    }
    out_rows += asking.count;
  }

  const Rows in = buffers_[op.in].rows, out = resize(op.out, out_rows);
  const size_t page_words = size_t(2) * op.kv_heads * head_words(op.head_dim, false);
  void* pages = operand_.reserve(writes.size() * page_words * sizeof(Word));
  const KvLayer kv{static_cast<Word*>(pages), page_words, false};
  const float* rotary = batch.rotary + op.rope_start * batch.tokens.size();
  const Attention attention{op.heads, op.kv_heads, op.head_dim, kv,   in.data,
                            in.width, rotary,      out.data,    style};
  const AttentionKernels& kernels = *kernels_.bf16_kv;
  pool_.each(int(writes.size()) * op.kv_heads,
             [&](int i) { kernels.write_kv(attention, writes[i / op.kv_heads], i % op.kv_heads); });
  pool_.each(int(items.size()), [&](size_t i) {
    kernels.attend(attention, items[i], items[std::min(i + 1, items.size() - 1)]);
  });
  return out;
}

}  // namespace baton
