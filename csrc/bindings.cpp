// The module baton._native.
#include "machine.h"

using namespace nb::literals;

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
      .value("GLU", Ending::kGlu)
      .value("ACTIVATED", Ending::kActivated);
  nb::enum_<Activation>(m, "Activation")
      .value("SILU", Activation::kSilu)
      .value("GELU", Activation::kGelu)
      .value("SIGMOID", Activation::kSigmoid)
      .value("CLAMPED", Activation::kClamped)
      .value("GELU_ERF", Activation::kGeluErf);
  // The program keeps pointers into these arrays, so a converted copy would not do.
  nb::class_<Machine>(m, "Machine")
      .def(nb::init<const std::string&, int>(), "isa"_a, "threads"_a)
      .def(nb::init<Machine*>(), "host"_a, nb::keep_alive<1, 2>())
      .def("arrange", &Machine::arrange, "threads"_a, "board"_a.noconvert().none(), "own"_a,
           "others"_a)
      .def("progress", &Machine::progress)
      .def("rest", &Machine::rest)
      .def("own_share", &Machine::own_share)
      .def("use_pages", &Machine::use_pages, "pages"_a.noconvert(), "int8"_a, "windows"_a,
           "state_pages"_a)
      .def("buffer", &Machine::buffer)
      .def("embed", &Machine::embed, "table"_a.noconvert(), "columns"_a, "layout"_a.none(),
           "order"_a.noconvert().none(), "out"_a)
      .def("embed_positions", &Machine::embed_positions, "table"_a.noconvert(), "offset"_a, "out"_a)
      .def("embed_segments", &Machine::embed_segments, "table"_a.noconvert(), "out"_a)
      .def("merge_media", &Machine::merge_media)
      .def("rms_norm", &Machine::rms_norm, "source"_a, "norm"_a.noconvert().none(), "epsilon"_a,
           "out"_a)
      .def("layer_norm", &Machine::layer_norm, "source"_a, "scale"_a.noconvert(),
           "bias"_a.noconvert().none(), "epsilon"_a, "out"_a)
      .def("linear", &Machine::linear, "product"_a.noconvert(), "source"_a.noconvert(), "out"_a,
           "column"_a)
      .def("add", &Machine::add, "source"_a.noconvert(), "factor"_a, "out"_a)
      .def("scale", &Machine::scale)
      .def("gate", &Machine::gate)
      .def("softcap", &Machine::softcap)
      .def("columns", &Machine::columns)
      .def("experts", &Machine::experts, "experts"_a.noconvert(), "inner"_a, "chosen"_a,
           "renormalise"_a, "scales"_a.noconvert().none(), "source"_a.noconvert(), "scores"_a,
           "out"_a)
      .def("attention", &Machine::attention, "place"_a, "heads"_a, "kv_heads"_a, "source"_a,
           "out"_a, "wanted_only"_a, "shares_kv"_a, "norms"_a.noconvert(), "scale"_a,
           "sinks"_a.noconvert().none(), "rope_start"_a, "rotary_dims"_a)
      .def("bidirectional_attention", &Machine::bidirectional_attention)
      .def("delta_net", &Machine::delta_net, "shape"_a, "layer"_a, "stripe_bytes"_a,
           "conv"_a.noconvert(), "log_rates"_a.noconvert(), "step_biases"_a.noconvert(), "qkv"_a,
           "betas"_a, "steps"_a, "out"_a)
      .def("keep_wanted", &Machine::keep_wanted)
      .def("take_pooled", &Machine::take_pooled)
      .def("load_adapter", &Machine::load_adapter)
      .def("rows", &Machine::rows, nb::rv_policy::reference_internal)
      .def("run", &Machine::run, "tokens"_a, "rotary"_a, "chunks"_a, "pages"_a,
           "media"_a = nb::tuple(), "bidirectional"_a = nb::tuple(), "drafts"_a = nb::tuple(),
           "second_segments"_a = nb::tuple(), "adapters"_a = nb::tuple(),
           nb::rv_policy::reference_internal)
      .def("sample", &Machine::sample)
      .def("seconds", &Machine::seconds);
}
