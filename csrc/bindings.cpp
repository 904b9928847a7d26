// baton._native. Every shape and bound is checked here, so nothing below has to.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <climits>

#include "isa.h"
#include "program.h"
#include "sample.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace baton {
namespace {

template <class T, class... Shape>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu, Shape...>;
using Panels = Array<const Word, nb::ndim<1>>;
using Ints = Array<const int32_t, nb::ndim<1>>;
using Vector = Array<const float, nb::ndim<1>>;
using Floats = Array<const float, nb::ndim<2>>;

// A packed matrix, its columns, layout, input order and bias, and what is done with the product.
using ProductFields = std::tuple<Panels, int, nb::object, std::optional<Ints>,
                                 std::optional<Vector>, Ending, Activation>;
// A buffer, and the weights and epsilon of an RMSNorm to read it through.
using SourceFields = std::tuple<int, std::optional<Vector>, double>;

void require(bool holds, const char* what) {
  if (!holds) throw nb::value_error(what);
}

auto as_array(const Rows& rows) {
  static float none;  // NumPy needs an address even for no rows
  return nb::ndarray<nb::numpy, float>(rows.data ? rows.data : &none,
                                       {size_t(rows.count), size_t(rows.width)});
}

const Kernels& kernels_named(const std::string& name) {
  for (const Isa& isa : supported_isas())
    if (isa.name == name) return *isa.kernels;
  throw nb::value_error(("this CPU cannot run the " + name + " kernels").c_str());
}

// The number of a Python string attribute's value among `names`, or their count if it is not one.
int choice(nb::handle object, const char* attribute, std::initializer_list<std::string> names) {
  return int(std::ranges::find(names, nb::cast<std::string>(object.attr(attribute))) -
             names.begin());
}

// From a `Layout` in backends/quantized.py, or None for bf16.
Layout read_layout(nb::handle from) {
  if (from.is_none()) return {};
  Layout layout{Codes(1 + choice(from, "codes", {"int", "fp8", "f16"})),
                nb::cast<int>(from.attr("bits")),
                nb::cast<int>(from.attr("group")),
                Scales(choice(from, "scales", {"f32", "f16", "bf16", "int8"})),
                Offsets(choice(from, "offsets", {"none", "stored", "zero_points"})),
                nb::cast<int>(from.attr("zero"))};
  const auto levels = nb::cast<std::vector<uint8_t>>(from.attr("levels"));
  const int bits = layout.bits, group = layout.group;
  const bool plain = levels.empty() && group == 128 && layout.scales == Scales::kF32 &&
                     layout.offsets == Offsets::kNone;
  const bool any_group = group == 16 || group == 32 || group == 64 || group == 128;
  const bool grouped = !levels.empty() ? levels.size() == 16 && bits == 4 && group == 32
                       : bits == 5     ? group == 32
                       : bits == 6     ? group == 16
                                       : any_group && ((bits >= 2 && bits <= 4) || bits == 8);
  const bool integers =
      grouped && layout.scales <= Scales::kInt8 && layout.offsets <= Offsets::kZeroPoints;
  require(layout.codes == Codes::kInt   ? integers
          : layout.codes == Codes::kFp8 ? plain && bits == 8
                                        : plain && bits == 16 && layout.codes == Codes::kF16,
          "no kernel reads this layout");
  std::ranges::copy(levels, layout.levels);
  layout.top_level = levels.empty() ? 0 : std::max<int>(1, std::ranges::max(levels));
  return layout;
}

Matrix shaped_matrix(int columns, int depth, nb::handle layout) {
  require(columns > 0 && columns % kPanel == 0, "a matrix must be whole panels");
  require(depth > 0 && depth % kBlock == 0, "a width must be a multiple of 16");
  return {nullptr, columns, depth, read_layout(layout)};
}

// One instruction set and its threads, with the program that they run.
class Machine {
 public:
  Machine(const std::string& isa, int threads)
      : kernels_(kernels_named(isa)), pool_(std::max(threads, 1)), program_(kernels_, pool_) {}

  // `board` has a row for each core, and is shared with the workers whose cores `others` are.
  void arrange(int threads, std::optional<Array<uint64_t, nb::shape<-1, Board::kCoreWords>>> board,
               const std::vector<int>& own, const std::vector<int>& others) {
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

  void merge_media(int buffer, int slice) {
    require(stages_.at(buffer) == Stage::kAllRows, "the buffer must hold every row");
    require(slice >= 0, "the slice is negative");
    media_width_ = std::max(media_width_, (size_t(slice) + 1) * program_.width(buffer));
    program_.add(MediaOp{slice, buffer});
  }

  void linear(const ProductFields& fields, const SourceFields& source, int out, int column) {
    const Source in = read_source(source, program_.width(std::get<0>(source)));
    require(column >= 0 && column % kBlock == 0, "a product must start at a multiple of 16");
    const Product product =
        read_product(fields, program_.width(in.buffer), program_.width(out) - column);
    require(in.buffer != out, "the output must be another buffer");
    const bool fresh =
        column == 0 && (product.ending == Ending::kStore || product.ending == Ending::kGlu);
    require(fresh || stages_[out] == stages_[in.buffer],
            "the output's rows differ from the input's");
    stages_[out] = stages_[in.buffer];
    program_.add(LinearOp{product, in, out, column});
  }

  void add(const SourceFields& source, float factor, int out) {
    const Source in = read_source(source, program_.width(out));
    require(program_.width(in.buffer) >= program_.width(out), "the input is too narrow");
    require(stages_[out] == stages_[in.buffer], "the output's rows differ from the input's");
    program_.add(AddOp{in, factor, out});
  }

  void scale(int buffer, float factor) {
    require(stages_.at(buffer) != Stage::kEmpty, "the buffer is empty");
    program_.add(ScaleOp{factor, buffer});
  }

  // Each expert is its products in order: one or two that give `inner` columns, and then the last.
  void experts(const std::vector<std::vector<ProductFields>>& experts, int inner, int chosen,
               bool renormalise, const SourceFields& source, int scores, int out) {
    const int count = int(experts.size()), depth = program_.width(std::get<0>(source));
    ExpertsOp op{{}, chosen, renormalise, read_source(source, depth), scores, out};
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

  void attention(Array<Word, nb::shape<-1, -1, 2, -1, -1>> pages, bool int8, int layer, int heads,
                 int in, int out, bool wanted_only, int window,
                 const std::optional<Vector>& query_norm, const std::optional<Vector>& key_norm,
                 float epsilon, float scale, const std::optional<Vector>& sinks, int rope) {
    const int kv_heads = int(pages.shape(3)), dim = program_.width(out) / std::max(heads, 1);
    require(dim > 0 && dim % kBlock == 0 && dim <= kMaxHeadDim,
            "a head must be a multiple of 16 wide, up to 256");
    require(pages.shape(4) == size_t(head_words(dim, int8)), "the pages have another head width");
    require(head_dim_ == 0 || head_dim_ == dim, "all layers must have one head width");
    require(layer >= 0 && size_t(layer) < pages.shape(1), "no such layer");
    require(heads > 0 && kv_heads > 0 && heads % kv_heads == 0, "KV heads must divide the heads");
    require(program_.width(in) >= (heads + 2 * kv_heads) * dim, "the input is too narrow");
    require(program_.width(out) == heads * dim, "the heads and the output differ in width");
    require(stages_[in] == Stage::kAllRows, "attention needs every row");
    require(window >= 0, "the window is negative");
    require(rope >= 0 && scale >= 0, "the rope or the scale is negative");
    ropes_ = std::max(ropes_, size_t(rope) + 1);
    held_.emplace_back(pages);
    head_dim_ = dim;
    pages_ = std::min(pages_, int(pages.shape(0)));
    stages_[out] = wanted_only ? Stage::kWantedRows : Stage::kAllRows;
    const size_t layer_words = 2 * kv_heads * pages.shape(4);
    const KvLayer kv{pages.data() + layer * layer_words, pages.shape(1) * layer_words, int8};
    const AttentionStyle style{window, keep(query_norm, dim), keep(key_norm, dim), epsilon,
                               scale,  keep(sinks, heads)};
    program_.add(AttentionOp{heads, kv_heads, dim, kv, wanted_only, in, out, style, rope});
  }

  void keep_wanted(int buffer) {
    require(stages_.at(buffer) == Stage::kAllRows, "the buffer must hold every row");
    stages_[buffer] = Stage::kWantedRows;
    program_.add(KeepWantedOp{buffer});
  }

  void take_pooled(int buffer, const Vector& norm, float epsilon, int out) {
    require(stages_.at(buffer) == Stage::kWantedRows, "the buffer must hold the wanted rows");
    require(buffer != out && program_.width(buffer) == program_.width(out),
            "the output must be another buffer of that width");
    stages_[buffer] = Stage::kLogitRows;
    program_.add(TakePooledOp{keep(norm, program_.width(out)), epsilon, buffer, out});
  }

  // A chunk is (position, count, wanted, pooled). `pages` is their page tables, end to end.
  // `media` is embeddings, each with the row of its first token.
  auto run(Ints tokens, Floats rotary, const std::vector<std::tuple<int, int, int, bool>>& chunks,
           Ints pages, const std::vector<std::pair<int, Floats>>& media) {
    Batch batch{{tokens.data(), tokens.size()}, rotary.data(), {}};
    size_t row = 0, page = 0;
    for (const auto& [position, count, wanted, pooled] : chunks) {
      require(position >= 0 && count > 0 && position < INT_MAX / 2 - count, "a chunk is empty");
      require(wanted >= 0 && wanted <= count, "a chunk wants more rows than it has");
      batch.chunks.push_back({{int(row), count, position, pages.data() + page}, wanted, pooled});
      row += count;
      page += (position + count + kPageTokens - 1) / kPageTokens;
    }
    require(row == tokens.size() && row > 0, "the chunks must cover the tokens");
    require(page == pages.size(), "the page tables must cover the chunks");
    require(below(tokens, vocab_), "a token is outside the vocabulary");
    require(below(pages, pages_), "a page is outside the pool");
    require(!head_dim_ || (rotary.shape(0) == ropes_ * row && int(rotary.shape(1)) == head_dim_),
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

  using DrawFields =
      std::tuple<int, float, int, float, uint64_t, uint32_t, uint32_t, int, float, int>;
  using EditFields = std::tuple<std::vector<std::pair<int, float>>, std::vector<int>, size_t, float,
                                float, float, nb::bytes, std::vector<int>>;

  // Each request is a row of the logits, with its draw and its edits.
  auto sample(Floats logits,
              std::vector<std::tuple<size_t, DrawFields, std::optional<EditFields>>> requests) {
    std::vector<Draw> draws;
    std::vector<std::optional<Edits>> edits;
    for (auto& [row, fields, edit] : requests) {
      const Draw draw = std::apply([](auto... field) { return Draw{field...}; }, fields);
      require(row < logits.shape(0), "no such row");
      require(draw.vocab > 0 && size_t(draw.vocab) <= logits.shape(1), "the row is too short");
      require(draw.forced < int(logits.shape(1)), "a token is outside the vocabulary");
      require(draw.temperature >= 0, "the temperature is negative");
      draws.push_back(draw);
      edits.push_back(edit ? std::optional(read_edits(*edit, draw.vocab)) : std::nullopt);
    }
    std::vector<std::tuple<int, float, std::vector<std::pair<int, float>>, int>> results(
        draws.size());
    {
      nb::gil_scoped_release release;
      pool_.each(int(draws.size()), [&](int i) {
        const float* row = logits.data() + std::get<0>(requests[i]) * logits.shape(1);
        auto [token, logprob, rank, top] =
            baton::sample(kernels_, row, draws[i], edits[i] ? &*edits[i] : nullptr);
        results[i] = {token, logprob, std::move(top), rank};
      });
    }
    return results;
  }

  std::vector<double> seconds() const { return program_.seconds(); }

 private:
  enum class Stage { kEmpty, kAllRows, kWantedRows, kLogitRows };

  static bool below(const Ints& values, int limit) {
    return std::all_of(values.data(), values.data() + values.size(),
                       [&](int value) { return value >= 0 && value < limit; });
  }

  static Edits read_edits(EditFields& fields, int vocab) {
    auto& [bias, history, prompt_length, repetition, frequency, presence, mask, banned] = fields;
    const auto natural = [](int id) { return id >= 0; };
    require(std::ranges::all_of(history, natural) && std::ranges::all_of(banned, natural) &&
                std::ranges::all_of(bias, natural, &std::pair<int, float>::first),
            "a token is outside the vocabulary");
    require(mask.size() == 0 || mask.size() * 8 >= size_t(vocab), "the mask is too short");
    return {std::move(bias),
            std::move(history),
            prompt_length,
            std::max(repetition, 1e-30f),
            frequency,
            presence,
            {static_cast<const uint8_t*>(mask.data()), mask.size()},
            std::move(banned)};
  }

  Source read_source(const SourceFields& fields, int width) {
    const auto& [buffer, norm, epsilon] = fields;
    require(stages_.at(buffer) != Stage::kEmpty, "the input is empty");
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
  Pool pool_;
  Program program_;
  std::vector<Stage> stages_;  // of each buffer, after the operations added so far
  std::vector<nb::ndarray<nb::ro>> held_;
  int vocab_ = INT_MAX, pages_ = INT_MAX, head_dim_ = 0;
  size_t media_width_ = 0, ropes_ = 1;
};

}  // namespace
}  // namespace baton

NB_MODULE(_native, m) {
  using namespace baton;
  // A worker leaves with its threads running, which the leak check would report.
  nb::set_leak_warnings(false);
  m.attr("BLOCK") = kBlock;
  m.attr("PANEL") = kPanel;
  m.attr("PLANES") = kPlanes;
  m.attr("STEP") = kStep;
  m.attr("DEPTH_UNIT") = kDepthUnit;
  m.attr("PAGE_TOKENS") = kPageTokens;
  m.attr("MAX_EXPERTS") = kMaxExperts;
  m.attr("MAX_HEAD_DIM") = kMaxHeadDim;
  m.attr("CORE_WORDS") = Board::kCoreWords;
  m.def("mark_cores", [](Array<uint64_t, nb::shape<-1, Board::kCoreWords>> words,
                         const std::vector<int>& cores, bool busy) {
    for (int core : cores) {
      require(core >= 0 && size_t(core) < words.shape(0), "a core is not on the board");
      Board board(words.data(), cores[0]);
      if (busy)
        board.take(core, true, Board::now());
      else
        board.leave(core);
    }
  });
  m.def(
      "matrix_bytes",
      [](int columns, int depth, nb::handle layout) {
        const Matrix matrix = shaped_matrix(columns, depth, layout);
        return std::pair(plane_stride(matrix) * sizeof(Word), matrix_words(matrix) * sizeof(Word));
      },
      "columns"_a, "depth"_a, "layout"_a.none());
  m.def("supported_isas", [] {
    std::vector<std::string> names;
    for (const Isa& isa : supported_isas()) names.push_back(isa.name);
    return names;
  });
  nb::enum_<Ending>(m, "Ending")
      .value("STORE", Ending::kStore)
      .value("ADD", Ending::kAdd)
      .value("GATED", Ending::kGated)
      .value("GLU", Ending::kGlu);
  nb::enum_<Activation>(m, "Activation")
      .value("SILU", Activation::kSilu)
      .value("GELU", Activation::kGelu)
      .value("CLAMPED", Activation::kClamped);
  // The program keeps pointers into these arrays, so a converted copy would not do.
  nb::class_<Machine>(m, "Machine")
      .def(nb::init<const std::string&, int>(), "isa"_a, "threads"_a)
      .def("arrange", &Machine::arrange, "threads"_a, "board"_a.noconvert().none(), "own"_a,
           "others"_a)
      .def("progress", &Machine::progress)
      .def("rest", &Machine::rest)
      .def("own_share", &Machine::own_share)
      .def("buffer", &Machine::buffer)
      .def("embed", &Machine::embed, "table"_a.noconvert(), "columns"_a, "layout"_a.none(),
           "order"_a.noconvert().none(), "out"_a)
      .def("merge_media", &Machine::merge_media)
      .def("linear", &Machine::linear, "product"_a.noconvert(), "source"_a.noconvert(), "out"_a,
           "column"_a)
      .def("add", &Machine::add, "source"_a.noconvert(), "factor"_a, "out"_a)
      .def("scale", &Machine::scale)
      .def("experts", &Machine::experts, "experts"_a.noconvert(), "inner"_a, "chosen"_a,
           "renormalise"_a, "source"_a.noconvert(), "scores"_a, "out"_a)
      .def("attention", &Machine::attention, "pages"_a.noconvert(), "int8"_a, "layer"_a, "heads"_a,
           "source"_a, "out"_a, "wanted_only"_a, "window"_a, "query_norm"_a.noconvert().none(),
           "key_norm"_a.noconvert().none(), "epsilon"_a, "scale"_a, "sinks"_a.noconvert().none(),
           "rope"_a)
      .def("keep_wanted", &Machine::keep_wanted)
      .def("take_pooled", &Machine::take_pooled, "buffer"_a, "norm"_a.noconvert(), "epsilon"_a,
           "out"_a)
      .def("rows", &Machine::rows, nb::rv_policy::reference_internal)
      .def("run", &Machine::run, "tokens"_a, "rotary"_a, "chunks"_a, "pages"_a,
           "media"_a = nb::tuple(), nb::rv_policy::reference_internal)
      .def("sample", &Machine::sample)
      .def("seconds", &Machine::seconds);
}
