// What Python builds a program with, and runs it with. Every shape and bound is checked here, so
// nothing below has to.
#pragma once

#include "arguments.h"
#include "sample_rows.h"

namespace baton {
namespace {

// One instruction set and its threads, with the program that they run.
class Machine {
 public:
  Machine(const std::string& isa, int threads)
      : kernels_(kernels_named(isa)),
        own_pool_(std::in_place, std::max(threads, 1)),
        pool_(*own_pool_),
        program_(kernels_, pool_) {}

  // Another program on the threads of `host`, which must outlive it. The two take turns.
  explicit Machine(Machine* host)
      : kernels_(host->kernels_), pool_(host->pool_), program_(kernels_, pool_) {}

  // `board` has a row for each core, and is shared with the workers whose cores `others` are.
  void arrange(int threads, std::optional<Array<uint64_t, nb::shape<-1, Board::kCoreWords>>> board,
               const std::vector<int>& own, const std::vector<int>& others) {
    require(own_pool_.has_value(), "its threads are another machine's");
    Lending lending;
    if (board && !own.empty()) {
      const auto listed = [&](int core) { return core >= 0 && size_t(core) < board->shape(0); };
      require(std::ranges::all_of(own, listed) && std::ranges::all_of(others, listed),
              "a core is not on the board");
      lending = {Board(board->data(), own[0]), own, others};
    }
    pool_.arrange(std::max(threads, 1), std::move(lending));
    board_ = board ? nb::ndarray<>(*board) : nb::ndarray<>();
  }

  uint64_t progress() const { return pool_.progress(); }
  void rest() { pool_.rest(); }
  double own_share() { return pool_.own_share(); }

  // `windows` has the window of each page table's layers, or 0.
  void use_pages(Array<Word, nb::ndim<2>> pages, bool int8, std::vector<int> windows,
                 int state_pages) {
    require(!pages_.is_valid(), "the pages are given once");
    require(state_pages >= 0 && std::ranges::all_of(windows, [](int size) { return size >= 0; }),
            "a window or a count of pages is negative");
    pages_ = pages;
    int8_ = int8;
    windows_ = std::move(windows);
    state_pages_ = state_pages;
  }

  int buffer(int width) {
    require(width > 0 && width % kBlock == 0, "a width must be a multiple of 16");
    stages_.push_back(Stage::kEmpty);
    return program_.add_buffer(width);
  }

  void embed(Panels table, int columns, nb::handle layout, const std::optional<Ints>& order,
             int out) {
    const Matrix matrix = keep(table, shaped_matrix(columns, program_.width(out), layout), order);
    vocab_ = std::min(vocab_, matrix.columns);
    stages_[out] = Stage::kAllRows;
    program_.add(EmbedOp{matrix, out});
  }

  void embed_positions(const Vector& table, int offset, int out) {
    const int width = program_.width(out), rows = int(table.size() / width);
    require(offset >= 0 && offset < rows, "the offset is outside the table");
    positions_ = std::min(positions_, rows - offset);
    stages_[out] = Stage::kAllRows;
    program_.add(LookupOp{keep(table, rows * width), 0, offset, out});
  }

  void embed_segments(const Vector& table, int out) {
    const int width = program_.width(out), rows = int(table.size() / width);
    require(rows > 0, "the table is empty");
    stages_[out] = Stage::kAllRows;
    program_.add(LookupOp{keep(table, rows * width), rows, 0, out});
  }

  void merge_media(int buffer, int slice) {
    require(stages_.at(buffer) == Stage::kAllRows, "the buffer must hold every row");
    require(slice >= 0, "the slice is negative");
    media_width_ = std::max(media_width_, (size_t(slice) + 1) * program_.width(buffer));
    program_.add(MediaOp{slice, buffer});
  }

  void rms_norm(int in, const std::optional<Vector>& norm, float epsilon, int out) {
    const int width = norm ? int(norm->size()) : program_.width(in);
    require(width > 0 && width % kBlock == 0 && program_.width(in) % width == 0,
            "a norm must divide the row, in multiples of 16");
    require(program_.width(in) == program_.width(out), "the output has another width");
    stages_[out] = filled(in);
    program_.add(NormOp{keep(norm, width), width, epsilon, in, out});
  }

  void layer_norm(int in, const Vector& scale, const std::optional<Vector>& bias, float epsilon,
                  int out) {
    const int width = program_.width(in);
    require(width == program_.width(out), "the output has another width");
    stages_[out] = filled(in);
    program_.add(LayerNormOp{keep(scale, width), keep(bias, width), epsilon, in, out});
  }

  void linear(const ProductFields& fields, const SourceFields& source, int out, int column) {
    const Source in = read_source(source, program_.width(std::get<0>(source)));
    require(column >= 0 && column % kBlock == 0, "a product must start at a multiple of 16");
    const Product product =
        read_product(fields, program_.width(in.buffer), program_.width(out) - column);
    require(in.buffer != out, "the output must be another buffer");
    const bool fresh =
        column == 0 && product.ending != Ending::kAdd && product.ending != Ending::kGated;
    require(fresh || stages_[out] == stages_[in.buffer],
            "the output's rows differ from the input's");
    stages_[out] = stages_[in.buffer];
    program_.add(LinearOp{product, in, out, column, stages_[out]});
  }

  void add(const SourceFields& source, float factor, int out) {
    const Source in = read_source(source, program_.width(out));
    require(program_.width(in.buffer) >= program_.width(out), "the input is too narrow");
    require(stages_[out] == stages_[in.buffer], "the output's rows differ from the input's");
    program_.add(AddOp{in, factor, out});
  }

  void scale(int buffer, const Vector& factor) {
    filled(buffer);
    program_.add(ScaleOp{*keep(factor, 1), buffer});
  }

  void gate(int buffer, int gates, bool single, Activation activation) {
    require(filled(buffer) == filled(gates), "the gates' rows differ from the values'");
    require(single || program_.width(gates) == program_.width(buffer), "each value needs a gate");
    program_.add(GateOp{activation, single, gates, buffer});
  }

  void softcap(int buffer, float cap) {
    filled(buffer);
    require(cap > 0, "the cap must be positive");
    program_.add(SoftcapOp{cap, buffer});
  }

  void columns(int in, int start, int out) {
    require(in != out && start >= 0 && start <= program_.width(in) - program_.width(out),
            "the columns lie outside the input");
    stages_[out] = filled(in);
    program_.add(ColumnsOp{start, in, out});
  }

  // Each expert is its products in order: one or two that give `inner` columns, and then the last.
  void experts(const std::vector<std::vector<ProductFields>>& experts, int inner, int chosen,
               bool renormalise, const std::optional<Vector>& scales, const SourceFields& source,
               int scores, int out) {
    const int count = int(experts.size()), depth = program_.width(std::get<0>(source));
    ExpertsOp op{{},     chosen, renormalise,        read_source(source, depth),
                 scores, out,    keep(scales, count)};
    require(chosen > 0 && chosen <= count && count <= kMaxExperts, "too many or too few experts");
    require(program_.width(scores) >= count && stages_[scores] == stages_[op.in.buffer],
            "each row needs a score for each expert");
    require(op.in.buffer != out && scores != out, "the output must be another buffer");
    for (const auto& products : experts) {
      require(products.size() == 2 || products.size() == 3, "an expert is two or three products");
      Expert& expert = op.experts.emplace_back();
      for (size_t i = 0; i + 1 < products.size(); ++i)
        expert.up.push_back(read_product(products[i], depth, inner));
      expert.down = read_product(products.back(), inner, program_.width(out));
    }
    stages_[out] = stages_[scores];
    program_.add(op);
  }

  // `place` is the layer's page table, and its number among that table's layers.
  void attention(std::pair<int, int> place, int heads, int kv_heads, int in, int out,
                 bool wanted_only, bool shares_kv, const HeadNormFields& norms, float scale,
                 const std::optional<Vector>& sinks, int rope_start, int rotary_dims) {
    const auto [table, layer] = place;
    const auto& [query_norm, key_norm, epsilon, value_norm] = norms;
    const int dim = head_dim(heads, kv_heads, out);
    use_rope(rope_start, rotary_dims, dim);
    require(table >= 0 && size_t(table) < windows_.size(), "no such page table");
    const size_t layer_words = size_t(2) * kv_heads * head_words(dim, int8_);
    require(layer >= 0 && (layer + 1) * layer_words <= pages_.shape(1), "the pages are too small");
    require(program_.width(in) >= (heads + (shares_kv ? 0 : 2 * kv_heads)) * dim,
            "the input is too narrow");
    require(shares_kv ? wanted_only && stages_[in] == Stage::kWantedRows
                      : stages_[in] == Stage::kAllRows,
            "attention needs every row, or with shared KV the wanted rows");
    require(scale >= 0, "the scale is negative");
    stages_[out] = wanted_only ? Stage::kWantedRows : Stage::kAllRows;
    const KvLayer kv{pages_.data() + layer * layer_words, pages_.shape(1), int8_};
    const AttentionStyle style{
        windows_[table],    keep(query_norm, dim), keep(key_norm, dim), float(epsilon), scale,
        keep(sinks, heads), rotary_dims,           value_norm,          shares_kv};
    program_.add(
        AttentionOp{heads, kv_heads, dim, kv, wanted_only, in, out, style, table, rope_start});
  }

  void bidirectional_attention(int heads, int kv_heads, int in, int out, bool wanted_only,
                               int window, int rope_start, int rotary_dims) {
    const int dim = head_dim(heads, kv_heads, out);
    use_rope(rope_start, rotary_dims, dim);
    require(program_.width(in) >= (heads + 2 * kv_heads) * dim, "the input is too narrow");
    require(stages_[in] == Stage::kAllRows, "attention needs every row");
    require(window >= 0 && window < INT_MAX / 2, "the window is out of range");
    causal_ = false;
    stages_[out] = wanted_only ? Stage::kWantedRows : Stage::kAllRows;
    program_.add(BidirectionalOp{heads, kv_heads, dim, wanted_only, in, out, window, rope_start,
                                 rotary_dims});
  }

  // `shape` is a `RecurrentLayers`, and `layer` is a number among its layers.
  void delta_net(nb::handle shape, int layer, size_t stripe_bytes,
                 const std::array<Vector, 3>& conv, const Vector& log_rates,
                 const Vector& step_biases, int qkv, int betas, int steps, int out) {
    const auto size = [&](const char* name) {
      const int value = nb::cast<int>(shape.attr(name));
      require(value > 0 && value <= 4096, "a DeltaNet's size is out of range");
      return value;
    };
    const int key_heads = size("key_heads"), value_heads = size("value_heads");
    const int key_dim = size("key_dim"), value_dim = size("value_dim"), taps = size("conv_width");
    const int keys = key_heads * key_dim, values = value_heads * value_dim;
    require(key_dim % kBlock == 0 && value_dim % kBlock == 0,
            "a head must be a multiple of 16 wide");
    require(value_heads % key_heads == 0, "key heads must divide the value heads");
    require(program_.width(qkv) >= 2 * keys + values && program_.width(out) == values &&
                program_.width(betas) >= value_heads &&
                program_.width(steps) == program_.width(betas),
            "a buffer has another width");
    for (int input : {qkv, betas, steps})
      require(stages_[input] == Stage::kAllRows && input != out, "DeltaNet needs every row");

    const size_t own_values = values / key_heads, stripe = stripe_bytes / sizeof(Word);
    const size_t words = key_dim * own_values + (taps - 1) * (2 * key_dim + own_values);
    require(layer >= 0 && (layer + 1) * words <= state_pages_ * stripe &&
                key_heads * stripe <= pages_.shape(1),
            "the state's pages are too few or too small");
    stages_[out] = Stage::kAllRows;
    const DeltaNet net{
        key_heads,
        value_heads,
        key_dim,
        value_dim,
        taps,
        {keep(conv[0], taps * keys), keep(conv[1], taps * keys), keep(conv[2], taps * values)},
        keep(log_rates, value_heads),
        keep(step_biases, value_heads)};
    const StateLayer state{pages_.data(), pages_.shape(1), stripe, layer * words, words};
    program_.add(DeltaNetOp{net, state, qkv, betas, steps, out});
  }

  void keep_wanted(int buffer) {
    require(stages_.at(buffer) == Stage::kAllRows, "the buffer must hold every row");
    stages_[buffer] = Stage::kWantedRows;
    program_.add(KeepWantedOp{buffer});
  }

  void take_pooled(int buffer, int out) {
    require(stages_.at(buffer) == Stage::kWantedRows, "the buffer must hold the wanted rows");
    require(buffer != out && program_.width(buffer) == program_.width(out),
            "the output must be another buffer of that width");
    stages_[buffer] = Stage::kLogitRows;
    program_.add(TakePooledOp{buffer, out});
  }

  // Replaces the adapter in a slot with a packed copy of these weights.
  void load_adapter(int slot, const std::vector<LoraFields>& loras) {
    require(slot >= 0, "the slot is negative");
    const std::vector<LoraParts> ops = read_loras(loras, program_.ops());
    nb::gil_scoped_release release;
    program_.load_adapter(slot, ops);
  }

  // A chunk is (position, count, wanted, pooled). `media` is embeddings, each with the row of
  // its first token. The other lists are as in backends/batch.py.
  auto run(Ints tokens, Vector rotary, const std::vector<std::tuple<int, int, int, bool>>& chunks,
           Ints pages, const std::vector<std::pair<int, Floats>>& media,
           std::vector<std::pair<int, int>> bidirectional, const std::vector<int>& drafts,
           const std::vector<int>& second_segments, const std::vector<int>& adapters) {
    Batch batch{{tokens.data(), tokens.size()}, rotary.data(), {}};
    size_t row = 0, page = 0;
    for (const auto& [position, count, wanted, pooled] : chunks) {
      require(position >= 0 && count > 0 && position < INT_MAX / 2 - count, "a chunk is empty");
      require(wanted >= 0 && wanted <= count, "a chunk wants more rows than it has");
      Chunk chunk{{int(row), count, position}, wanted, pooled, {}};
      const auto own = [&](const std::vector<int>& list, int otherwise) {
        return batch.chunks.size() < list.size() ? list[batch.chunks.size()] : otherwise;
      };
      chunk.wants_first = !causal_ && wanted == 1;
      chunk.second_segment = own(second_segments, 0);
      chunk.adapter = own(adapters, -1);
      require(causal_ || position == 0, "a model that is not causal takes whole sequences");
      require(position + count <= positions_, "a position is outside the model's table");
      require(chunk.adapter < 0 || program_.has_adapter(chunk.adapter), "the slot has no adapter");
      const auto take_pages = [&](int number) {
        return pages.data() + std::exchange(page, page + number);
      };
      for (int window : windows_)
        chunk.tables.push_back(take_pages(divide_up(position + count, kPageTokens) -
                                          first_key(position, window) / kPageTokens));
      chunk.state_in = take_pages(state_pages_);
      const int drafted = own(drafts, 0);
      require(drafted >= 0 && drafted < count, "a chunk must start with a token that is no draft");
      for (int i = 0; state_pages_ && i <= drafted; ++i)
        chunk.states_out.push_back(take_pages(state_pages_));
      batch.chunks.push_back(std::move(chunk));
      row += count;
    }
    int ended = 0;
    for (const auto& [first, count] : bidirectional) {
      const auto contains = [&](const Chunk& chunk) {
        return first >= chunk.span.row && count <= chunk.span.row + chunk.span.count - first;
      };
      require(first >= ended && count > 0 && std::ranges::any_of(batch.chunks, contains),
              "bidirectional runs must be in order, each within a chunk");
      ended = first + count;
    }
    batch.bidirectional = std::move(bidirectional);
    require(row == tokens.size() && row > 0, "the chunks must cover the tokens");
    require(page == pages.size(), "the page tables must cover the chunks");
    require(below(tokens, vocab_), "a token is outside the vocabulary");
    require(pages.size() == 0 || below(pages, int(pages_.shape(0))), "a page is outside the pool");
    require(rotary.size() == rotary_width_ * row,
            "each token needs a row of cosines and sines for each rope");
    size_t taken = 0;
    for (const auto& [first, values] : media) {
      require(media_width_ > 0, "the model takes no media");
      require(values.shape(1) == media_width_, "the media has another width");
      require(first >= 0 && size_t(first) >= taken, "media must be in order, and not overlap");
      taken = first + values.shape(0);
      require(taken <= row, "the media lies outside the tokens");
      require(reinterpret_cast<uintptr_t>(values.data()) % alignof(float) == 0,
              "the media is not aligned");
      batch.media.push_back({first, int(values.shape(0)), values.data(), media_width_});
    }
    Rows out;
    {
      nb::gil_scoped_release release;
      out = program_.run(batch);
    }
    return as_array(out);
  }

  auto rows(int buffer) const { return as_array(program_.rows(buffer)); }

  auto sample(Floats logits, SampleRequests requests) {
    return sample_rows(kernels_, pool_, logits, std::move(requests));
  }

  std::vector<double> seconds() const { return program_.seconds(); }

 private:
  Stage filled(int buffer) const {
    require(stages_.at(buffer) != Stage::kEmpty, "the input is empty");
    return stages_[buffer];
  }

  int head_dim(int heads, int kv_heads, int out) const {
    require(heads > 0 && kv_heads > 0 && heads % kv_heads == 0, "KV heads must divide the heads");
    const int dim = program_.width(out) / heads;
    require(dim > 0 && dim % kBlock == 0 && dim <= kMaxHeadDim,
            "a head must be a multiple of 16 wide, up to 512");
    require(program_.width(out) == heads * dim, "the heads and the output differ in width");
    return dim;
  }

  void use_rope(int start, int dims, int head_dim) {
    require(start >= 0, "the rope is negative");
    require(dims >= 0 && dims <= head_dim, "a head has fewer dimensions than are rotated");
    rotary_width_ = std::max(rotary_width_, size_t(start) + dims);
  }

  Source read_source(const SourceFields& fields, int width) {
    const auto& [buffer, norm, epsilon] = fields;
    filled(buffer);
    return {buffer, keep(norm, width), float(epsilon)};
  }

  // `room` is how many columns of output there is space for.
  Product read_product(const ProductFields& fields, int depth, int room) {
    const auto& [weights, columns, layout, order, bias, ending, activation] = fields;
    const Matrix matrix = keep(weights, shaped_matrix(columns, depth, layout), order);
    require(ending == Ending::kGlu ? columns / 2 == room : columns - kBlock <= room,
            "the weights and the output differ in width");
    return {matrix, ending, keep(bias, columns), activation};
  }

  const float* keep(const std::optional<Vector>& vector, int width) {
    if (!vector) return nullptr;
    require(int(vector->size()) == width, "a norm or a bias has another width");
    held_.emplace_back(*vector);
    return vector->data();
  }

  Matrix keep(const Panels& panels, Matrix matrix, const std::optional<Ints>& order) {
    require(panels.size() == matrix_words(matrix), "the weights have another shape");
    held_.emplace_back(panels);
    matrix.data = panels.data();
    if (order) {
      require(matrix.layout.codes != Codes::kBf16, "bf16 weights cannot be reordered");
      require(int(order->size()) == matrix.depth && below(*order, matrix.depth),
              "an input is outside the row");
      held_.emplace_back(*order);
      matrix.order = order->data();
    }
    return matrix;
  }

  const Kernels& kernels_;
  nb::ndarray<> board_;  // outlives the pool
  std::optional<Pool> own_pool_;
  Pool& pool_;
  Program program_;
  std::vector<Stage> stages_;  // of each buffer, after the operations added so far
  std::vector<nb::ndarray<nb::ro>> held_;
  Array<Word, nb::ndim<2>> pages_;
  std::vector<int> windows_;
  bool int8_ = false, causal_ = true;
  int vocab_ = INT_MAX, positions_ = INT_MAX, state_pages_ = 0;
  size_t media_width_ = 0, rotary_width_ = 0;
};

}  // namespace
}  // namespace baton
