// The forms in which Python passes arrays and layouts, and how they are read.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <climits>

#include "isa.h"
#include "program.h"

namespace nb = nanobind;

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
// The weights for queries and for keys, the epsilon, and whether values are normalised too.
using HeadNormFields = std::tuple<std::optional<Vector>, std::optional<Vector>, double, bool>;
// The number of a `linear` operation, and a `LoraPart`'s column, leap, A, B and scale.
using LoraFields = std::tuple<size_t, int, int, Floats, Floats, float>;

void require(bool holds, const char* what) {
  if (!holds) throw nb::value_error(what);
}

bool below(const Ints& values, int limit) {
  return std::all_of(values.data(), values.data() + values.size(),
                     [&](int value) { return value >= 0 && value < limit; });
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

// Sorts an adapter's weights by operation.
std::vector<LoraParts> read_loras(const std::vector<LoraFields>& loras,
                                  const std::vector<Op>& ops) {
  std::vector<LoraParts> sorted(ops.size());
  for (const auto& [number, column, leap, a, b, scale] : loras) {
    const LinearOp* op = number < ops.size() ? std::get_if<LinearOp>(&ops[number]) : nullptr;
    require(op, "an adapter changes only linear layers");
    const Matrix& matrix = op->product.weights;
    const size_t rank = a.shape(0), outputs = b.shape(0);
    require(rank > 0 && rank <= 1 << 16 && b.shape(1) == rank && a.shape(1) == size_t(matrix.depth),
            "an adapter's matrices have other shapes");
    require(column >= 0 && column % kBlock == 0 && (leap == kBlock || leap == kPanel) &&
                outputs > 0 && column + (outputs - 1) / kBlock * leap < size_t(matrix.columns),
            "an adapter's outputs lie outside the product");
    sorted[number].depth = matrix.depth;
    sorted[number].columns = matrix.columns;
    sorted[number].parts.push_back(
        {a.data(), b.data(), int(rank), int(outputs), scale, column, leap});
  }
  return sorted;
}

}  // namespace
}  // namespace baton
