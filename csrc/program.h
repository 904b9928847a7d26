// A model's forward pass as a list of operations, so that a whole step is one call.
#pragma once

#include <memory>
#include <span>
#include <variant>
#include <vector>

#include "kernels/attention_op.h"
#include "kernels/kernels.h"
#include "pool.h"

namespace baton {

// Operations name their inputs and outputs by buffer number. Each is described in ops.py.
struct EmbedOp {
  Matrix table;
  int out;
};

struct MediaOp {
  int slice;
  int buffer;
};

// A buffer, read through an RMSNorm unless `norm` is null.
struct Source {
  int buffer;
  const float* norm = nullptr;
  float epsilon = 0;
};

struct NormOp {
  const float* norm;  // or null
  int width;          // of each run of columns that is normalised by itself
  float epsilon;
  int in, out;
};

struct LinearOp {
  Product product;
  Source in;
  int out;
  int column = 0;  // of `out`, where the product starts
};

struct AddOp {
  Source in;
  float factor;
  int out;
};

struct ScaleOp {
  float factor;
  int buffer;
};

struct GateOp {
  Activation activation;
  bool single;  // one gate for a whole row
  int gates, buffer;
};

struct SoftcapOp {
  float cap;
  int buffer;
};

struct ColumnsOp {
  int start;
  int in, out;
};

constexpr int kMaxExperts = 1024;

struct Expert {
  std::vector<Product> up;  // gates and values together, or else one after the other
  Product down;
};

struct ExpertsOp {
  std::vector<Expert> experts;
  int chosen;
  bool renormalise;
  Source in;
  int scores, out;
  const float* scales = nullptr;
};

struct AttentionOp {
  int heads, kv_heads, head_dim;
  KvLayer kv;
  bool wanted_only;
  int in, out;
  AttentionStyle style = {};
  int table = 0;
  int rope_start = 0;  // the widths of the batch's rotary tables that come before its own
};

// Where a layer's recurrent state is. protocol/page_layout.py describes the stripes.
struct StateLayer {
  Word* pool;
  size_t page_words, stripe_words;
  size_t start, words;  // within a key head's joined stripes
};

struct DeltaNetOp {
  DeltaNet net;
  StateLayer state;
  int qkv, betas, steps, out;
};

struct KeepWantedOp {
  int buffer;
};

struct TakePooledOp {
  int buffer, out;
};

using Op = std::variant<EmbedOp, MediaOp, NormOp, LinearOp, AddOp, ScaleOp, GateOp, SoftcapOp,
                        ColumnsOp, ExpertsOp, AttentionOp, DeltaNetOp, KeepWantedOp, TakePooledOp>;

struct Chunk {
  Span span;                           // with no pages
  int wanted;                          // how many of its last tokens need an output
  bool pooled;                         // those outputs are hidden states, not logits
  std::vector<const int32_t*> tables;  // each starts at the first page that the chunk reads
  // Pages of recurrent state: before the chunk, and after each of its last few rows.
  const int32_t* state_in = nullptr;
  std::vector<const int32_t*> states_out = {};
};

// Embeddings for `count` of the batch's tokens, from `row` on.
struct Media {
  int row, count;
  const float* data;
  size_t width;
};

struct Batch {
  std::span<const int32_t> tokens;
  const float* rotary;        // [rope][token][its width]
  std::vector<Chunk> chunks;  // they cover the tokens, in order
  std::vector<Media> media = {};
  // The first row and the count of each run whose rows see one another, in order.
  std::vector<std::pair<int, int>> bidirectional = {};
};

struct Rows {
  float* data;
  int count;
  int width;
};

// Memory that grows on demand and forgets its contents when it does.
class Scratch {
 public:
  void* reserve(size_t bytes);

 private:
  struct Free {
    void operator()(void* memory) const;
  };
  std::unique_ptr<void, Free> memory_;
  size_t size_ = 0;
};

// It trusts its caller for shapes and bounds.
class Program {
 public:
  Program(const Kernels& kernels, Pool& pool) : kernels_(kernels), pool_(pool) {}

  int add_buffer(int width);
  int width(int buffer) const { return buffers_.at(buffer).rows.width; }
  Rows rows(int buffer) const { return buffers_.at(buffer).rows; }
  void add(const Op& op);

  // The last operation's output, valid until the next run.
  Rows run(const Batch& batch);

  // The time spent so far in each operation.
  const std::vector<double>& seconds() const { return seconds_; }

 private:
  struct Buffer {
    Scratch memory;
    Rows rows;
  };

  Rows& resize(int buffer, int count);
  Rows execute(const EmbedOp&, const Batch&);
  Rows execute(const MediaOp&, const Batch&);
  Rows execute(const NormOp&, const Batch&);
  Rows execute(const LinearOp&, const Batch&);
  Rows execute(const AddOp&, const Batch&);
  Rows execute(const ScaleOp&, const Batch&);
  Rows execute(const GateOp&, const Batch&);
  Rows execute(const SoftcapOp&, const Batch&);
  Rows execute(const ColumnsOp&, const Batch&);
  Rows execute(const ExpertsOp&, const Batch&);
  Rows execute(const AttentionOp&, const Batch&);
  Rows execute(const DeltaNetOp&, const Batch&);
  Rows execute(const KeepWantedOp&, const Batch&);
  Rows execute(const TakePooledOp&, const Batch&);
  // Computes several products, with the threads sharing out all of their work at once.
  void multiply(std::span<Linear> linears);

  const Kernels& kernels_;
  Pool& pool_;
  std::vector<Op> ops_;
  std::vector<double> seconds_;
  std::vector<Buffer> buffers_;
  Scratch operand_, expert_inner_, expert_out_, rotary_;
};

}  // namespace baton
