// Divides linear layers and experts into items, and shares them out among the threads.
#include <algorithm>
#include <numeric>
#include <utility>

#include "program.h"

namespace baton {
namespace {

// One product's share of a job's items.
struct Part {
  const Linear* linear;
  const LinearKernels* kernels;
  int tile_rows, tiles, blocks;
  int first_tile, first_item;
};

// A row's use of one expert.
struct Choice {
  int expert;
  float weight;
  int slot;  // its row among those of all the experts
};

// Leaves the choices in the experts' order.
void choose(const Kernels& kernels, const ExpertsOp& op, const float* scores,
            std::span<Choice> choices) {
  const int count = int(op.experts.size());
  int kept = 0;  // the best so far, highest first
  for (int expert = 0; expert < count; ++expert) {
    int at = kept;
    while (at > 0 && scores[expert] > scores[choices[at - 1].expert]) --at;
    if (at == op.chosen) continue;
    kept = std::min(kept + 1, op.chosen);
    std::shift_right(choices.begin() + at, choices.begin() + kept, 1);
    choices[at].expert = expert;
  }
  float powers[kMaxExperts];
  float total = kernels.exponentiate(scores, count, scores[choices[0].expert], 1.44269504f, powers);
  std::ranges::sort(choices, {}, &Choice::expert);
  if (op.renormalise) {
    total = 0;
    for (const Choice& choice : choices) total += powers[choice.expert];
  }
  for (Choice& choice : choices)
    choice.weight = powers[choice.expert] / total * (op.scales ? op.scales[choice.expert] : 1);
}

float* reserve_rows(Scratch& scratch, size_t count, size_t width) {
  return static_cast<float*>(scratch.reserve(count * width * sizeof(float)));
}

}  // namespace

void Program::group_by_adapter(const Batch& batch) {
  for (Stage stage : {Stage::kAllRows, Stage::kWantedRows, Stage::kLogitRows}) {
    std::vector<AdapterRows>& groups = adapter_rows_[size_t(stage)];
    groups.clear();
    int row = 0;
    for (const Chunk& chunk : batch.chunks) {
      const int first = std::exchange(row, row + chunk.rows_at(stage));
      if (chunk.adapter < 0) continue;
      const Adapter* adapter = &adapters_.at(chunk.adapter);
      auto group = std::ranges::find(groups, adapter, &AdapterRows::adapter);
      if (group == groups.end()) group = groups.insert(group, {adapter});
      for (int i = first; i < row; ++i) group->rows.push_back(i);
    }
  }
}

std::vector<std::span<const int32_t>> Program::attach_loras(Linear& linear, Stage stage) {
  const std::vector<AdapterRows>& groups = adapter_rows_[size_t(stage)];
  size_t floats = 0;
  for (const auto& [adapter, rows] : groups)
    if (const Lora* lora = adapter->lora(current_)) floats += rows.size() * lora->inner;
  if (floats == 0) return {};

  float* inner = reserve_rows(lora_inner_, floats, 1);
  lora_rows_.assign(linear.rows, {});
  linear.loras = lora_rows_.data();
  const size_t tile_rows = kernels_.bf16.tiling(linear.weights).rows;
  std::vector<std::span<const int32_t>> tiles;
  for (const auto& [adapter, rows] : groups)
    if (const Lora* lora = adapter->lora(current_)) {
      for (int row : rows) lora_rows_[row] = {lora, std::exchange(inner, inner + lora->inner)};
      for (size_t i = 0; i < rows.size(); i += tile_rows)
        tiles.emplace_back(&rows[i], std::min(tile_rows, rows.size() - i));
    }
  return tiles;
}

void Program::multiply(std::span<Linear> linears,
                       std::span<const std::span<const int32_t>> shrinks) {
  std::vector<Part> parts;
  std::vector<size_t> offsets{0};
  int tiles = 0, items = 0;
  for (const Linear& linear : linears) {
    const Codes codes = linear.weights.layout.codes;
    const LinearKernels& kernels = codes == Codes::kBf16  ? kernels_.bf16
                                   : codes == Codes::kInt ? kernels_.integers
                                                          : kernels_.floats;
    const Tiling tiling = kernels.tiling(linear.weights);
    const int own = divide_up(linear.rows, tiling.rows), blocks = divide_up(own, tiling.item_tiles);
    parts.push_back({&linear, &kernels, tiling.rows, own, blocks, tiles, items});
    offsets.push_back(offsets.back() + (own * tiling.bytes + 63) / 64 * 64);
    tiles += own;
    items += blocks * (linear.weights.columns / kPanel);
  }
  char* operands = static_cast<char*>(operand_.reserve(offsets.back()));
  for (size_t i = 0; i < linears.size(); ++i) linears[i].operand = operands + offsets[i];

  pool_.each(tiles + int(shrinks.size()), [&](int tile) {
    if (tile >= tiles) {
      thread_local Scratch scratch;
      const std::span<const int32_t> rows = shrinks[tile - tiles];
      return kernels_.shrink(linears[0], rows.data(), int(rows.size()),
                             scratch.reserve(kernels_.bf16.tiling(linears[0].weights).bytes));
    }
    const Part& part = *(std::ranges::upper_bound(parts, tile, {}, &Part::first_tile) - 1);
    const int first = (tile - part.first_tile) * part.tile_rows;
    for (int row = first; row < std::min(part.linear->rows, first + part.tile_rows); ++row)
      part.kernels->prepare(*part.linear, row);
  });
  pool_.each(items, [&](int item) {
    const Part& part = *(std::ranges::upper_bound(parts, item, {}, &Part::first_item) - 1);
    const Linear& linear = *part.linear;
    const int panels = linear.weights.columns / kPanel, own = item - part.first_item;
    const auto start_of = [&](int block) {
      return std::min(linear.rows, block * part.tiles / part.blocks * part.tile_rows);
    };
    const int row = start_of(own / panels);
    part.kernels->multiply(linear, row, start_of(own / panels + 1) - row, own % panels);
  });
}

Rows Program::execute(const LinearOp& op, const Batch&) {
  const Rows in = buffers_[op.in.buffer].rows;
  const Rows out = resize(op.out, in.count);
  Linear linear{op.product,           op.in.norm, op.in.epsilon,        in.data, nullptr, in.count,
                out.data + op.column, out.width,  out.width - op.column};
  multiply({&linear, 1}, attach_loras(linear, op.stage));
  return out;
}

Rows Program::execute(const ExpertsOp& op, const Batch&) {
  const Rows in = buffers_[op.in.buffer].rows, scores = buffers_[op.scores].rows;
  const Rows out = resize(op.out, in.count);
  std::vector<Choice> choices(size_t(in.count) * op.chosen);
  const auto choices_of = [&](size_t row) {
    return std::span(choices).subspan(row * op.chosen, op.chosen);
  };
  pool_.each(in.count, [&](size_t row) {
    choose(kernels_, op, scores.data + row * scores.width, choices_of(row));
  });

  // Each expert gets a run of slots, with one for each row that chose it.
  std::vector<int> starts(op.experts.size() + 1);
  for (Choice& choice : choices) choice.slot = starts[choice.expert + 1]++;
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  std::vector<int32_t> picks(choices.size());
  for (size_t i = 0; i < choices.size(); ++i)
    picks[choices[i].slot += starts[choices[i].expert]] = int(i / op.chosen);

  const int inner = op.experts[0].down.weights.depth;
  float* const inners = reserve_rows(expert_inner_, choices.size(), inner);
  float* const results = reserve_rows(expert_out_, choices.size(), out.width);
  std::vector<Linear> ups[2], downs;
  for (size_t e = 0; e < op.experts.size(); ++e) {
    const size_t first = starts[e];
    const int rows = starts[e + 1] - starts[e];
    if (rows == 0) continue;
    const auto& [up, down] = op.experts[e];
    for (size_t i = 0; i < up.size(); ++i)
      ups[i].push_back({up[i], op.in.norm, op.in.epsilon, in.data, &picks[first], rows,
                        inners + first * inner, inner, inner});
    downs.push_back({down, nullptr, 0, inners + first * inner, nullptr, rows,
                     results + first * out.width, out.width, out.width});
  }
  for (std::vector<Linear>* linears : {&ups[0], &ups[1], &downs}) multiply(*linears);

  pool_.each(out.count, [&](size_t row) {
    float* to = out.data + row * out.width;
    std::fill_n(to, out.width, 0.0f);
    for (const Choice& choice : choices_of(row)) {
      const float *from = results + size_t(choice.slot) * out.width, weight = choice.weight;
      for (int i = 0; i < out.width; ++i) to[i] += weight * from[i];
    }
  });
  return out;
}

}  // namespace baton
