// A model's forward pass as a list of operations, so that a whole step is one call.
#pragma once

#include <array>
#include <map>
#include <span>
#include <variant>
#include <vector>

#include "adapter.h"
#include "kernels/attention_op.h"
#include "kernels/kernels.h"
#include "pool.h"
#include "scratch.h"

namespace baton {

// Which of a step's rows a buffer holds.
enum class Stage { kEmpty, kAllRows, kWantedRows, kLogitRows };

// Operations name their inputs and outputs by buffer number. Each is described in ops.py.
struct EmbedOp {
  Matrix table;
  int out;
};

// Each row gets the table's row for its position, or for its segment.
struct LookupOp {
  const float* table;  // [row][the width of `out`]
  int segments;        // the rows of a table of segments, or 0 for one of positions
  int offset;          // the row of position 0. The row before it, and that token id, are padding's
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

struct LayerNormOp {
  const float *scale, *bias;  // the bias may be null
  float epsilon;
  int in, out;
};

struct LinearOp {
  Product product;
  Source in;
  int out;
  int column = 0;  // of `out`, where the product starts
  Stage stage = Stage::kAllRows;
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

struct BidirectionalOp {
  int heads, kv_heads, head_dim;
  bool wanted_only;
  int in, out;
  int window = 0;  // how far a row sees in each direction; 0 is all the way
  int rope_start = 0, rotary_dims = 0;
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

using Op = std::variant<EmbedOp, LookupOp, MediaOp, NormOp, LayerNormOp, LinearOp, AddOp, ScaleOp,
                        GateOp, SoftcapOp, ColumnsOp, ExpertsOp, AttentionOp, BidirectionalOp,
                        DeltaNetOp, KeepWantedOp, TakePooledOp>;

struct Chunk {
  Span span;                           // with no pages
  int wanted;                          // how many of its last tokens need an output
  bool pooled;                         // those outputs are hidden states, not logits
  std::vector<const int32_t*> tables;  // each starts at the first page that the chunk reads
  // Pages of recurrent state: before the chunk, and after each of its last few rows.
  const int32_t* state_in = nullptr;
  std::vector<const int32_t*> states_out = {};
  bool wants_first = false;  // the wanted rows are its first ones instead
  int second_segment = 0;    // its first token of type 1, or 0 if there is none
  int adapter = -1;          // a slot, or -1 for none

  int first_wanted() const { return wants_first ? 0 : span.count - wanted; }
  int rows_at(Stage stage) const {
    return stage == Stage::kAllRows               ? span.count
           : stage == Stage::kLogitRows && pooled ? 0
                                                  : wanted;
  }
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

// It trusts its caller for shapes and bounds.
class Program {
 public:
  Program(const Kernels& kernels, Pool& pool) : kernels_(kernels), pool_(pool) {}

  int add_buffer(int width);
  int width(int buffer) const { return buffers_.at(buffer).rows.width; }
  Rows rows(int buffer) const { return buffers_.at(buffer).rows; }
  void add(const Op& op);
  const std::vector<Op>& ops() const { return ops_; }

  // `ops` has an entry for each operation.
  void load_adapter(int slot, std::span<const LoraParts> ops) {
    adapters_.erase(slot);  // first, so that the two are never in memory together
    adapters_.try_emplace(slot, ops, pool_);
  }
  bool has_adapter(int slot) const { return adapters_.contains(slot); }

  // The last operation's output, valid until the next run.
  Rows run(const Batch& batch);

  // The time spent so far in each operation.
  const std::vector<double>& seconds() const { return seconds_; }

 private:
  struct Buffer {
    Scratch memory;
    Rows rows;
  };

  // The rows of a buffer that have one adapter.
  struct AdapterRows {
    const Adapter* adapter;
    std::vector<int32_t> rows = {};
  };

  void group_by_adapter(const Batch&);
  // Gives each row of the current operation its `Lora`, and returns the tiles of rows to shrink.
  std::vector<std::span<const int32_t>> attach_loras(Linear&, Stage);

  Rows& resize(int buffer, int count);
  Rows execute(const EmbedOp&, const Batch&);
  Rows execute(const LookupOp&, const Batch&);
  Rows execute(const MediaOp&, const Batch&);
  Rows execute(const NormOp&, const Batch&);
  Rows execute(const LayerNormOp&, const Batch&);
  Rows execute(const LinearOp&, const Batch&);
  Rows execute(const AddOp&, const Batch&);
  Rows execute(const ScaleOp&, const Batch&);
  Rows execute(const GateOp&, const Batch&);
  Rows execute(const SoftcapOp&, const Batch&);
  Rows execute(const ColumnsOp&, const Batch&);
  Rows execute(const ExpertsOp&, const Batch&);
  Rows execute(const AttentionOp&, const Batch&);
  Rows execute(const BidirectionalOp&, const Batch&);
  Rows execute(const DeltaNetOp&, const Batch&);
  Rows execute(const KeepWantedOp&, const Batch&);
  Rows execute(const TakePooledOp&, const Batch&);
  // Computes several products, with the threads sharing out all of their work at once.
  // `shrinks` are tiles of the first product's rows.
  void multiply(std::span<Linear> linears, std::span<const std::span<const int32_t>> shrinks = {});

  const Kernels& kernels_;
  Pool& pool_;
  std::vector<Op> ops_;
  std::vector<double> seconds_;
  std::vector<Buffer> buffers_;
  size_t current_ = 0;                                    // the operation that is running
  std::map<int, Adapter> adapters_;                       // by slot
  std::array<std::vector<AdapterRows>, 4> adapter_rows_;  // of this step, by `Stage`
  std::vector<LoraRow> lora_rows_;
  Scratch operand_, expert_inner_, expert_out_, rotary_, lora_inner_;
};

}  // namespace baton
