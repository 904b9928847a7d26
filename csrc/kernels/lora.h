// An adapter's share of a product: B(Ax), added to a row's sums before their ending.
//
// x, A and B are bf16 whatever the weights are. The scaled Ax is rounded to bf16 too, and its
// products with B continue the row's sums in the usual order.
#pragma once

#include "input.h"
#include "tile.h"

namespace baton {
namespace {

// Computes Ax for a tile of rows that have the same adapter.
void shrink(const Linear& op, const int32_t* rows, int count, void* scratch) {
  const Lora& lora = *op.loras[rows[0]].lora;
  const int depth = op.weights.depth;
  constexpr size_t kStreamWords = 1024;
  for (size_t i = 0; i < kStreamWords; i += 16) __builtin_prefetch(lora.a + i, 0, 2);
  Element* operand = static_cast<Element*>(scratch);
  for (int r = 0; r < count; ++r) put_row(Input(op, rows[r]), operand + tiled(r, 0, depth));

  for (int first = 0; first < lora.inner; first += kPanel) {
    const size_t width = smaller(kPanel, lora.inner - first);
    const Right right{lora.a + size_t(first) * depth / 2, depth, width, kPlanes * width};
    Ahead ahead{right.data + kStreamWords, right.stride, right.leap};
    alignas(64) float sums[kTileRows][kPanel];
    product(count, int(width), operand, right, sums[0], kPanel, ahead);
    for (int r = 0; r < count; ++r) {
      Element* inner = static_cast<Element*>(op.loras[rows[r]].inner) + first;
      for (size_t i = 0; i < width; i += kLanes)
        put(inner + i, round_bf16(load(sums[r] + i) * load(lora.scales + first + i)));
    }
  }
}

// Adds B(Ax) to one panel's sums, for neighbouring rows that have the same adapter.
template <int kRows>
BATON_INLINE void expand_rows(const LoraRow* rows, float (*sums)[kPanel], int panel) {
  constexpr int kBlocks = kPanel / kBlock;
  const Lora& lora = *rows->lora;
  const int32_t* starts = lora.starts + panel * kBlocks;
  if (starts[0] < 0 && starts[1] < 0) return;
  const size_t panel_words = lora.rank / 2 * kPanel;
  const Word* pairs = lora.b + panel * panel_words;
  const auto each_block = [](const auto& work) BATON_INLINE_LAMBDA {
    BATON_UNROLL
    for (int i = 0; i < kRows * kBlocks; ++i) work(i / kBlocks, i % kBlocks);
  };

  Vec totals[kRows][kBlocks][1][kBlockVecs];
  const Element* inner[kRows][kBlocks];
  each_block([&](int r, int block) BATON_INLINE_LAMBDA {
    inner[r][block] = static_cast<const Element*>(rows[r].inner) + larger(0, starts[block]);
    for (int v = 0; v < kBlockVecs; ++v)
      totals[r][block][0][v] = load(sums[r] + block * kBlock + v * kLanes);
  });
  for (size_t k = 0; k < size_t(lora.rank); k += kRankUnit) {
    BATON_UNROLL
    for (int i = 0; i < kRankUnit; i += 2, pairs += kPanel) {
      prefetch<kPanel>(pairs + panel_words);
      each_block([&](int r, int block) BATON_INLINE_LAMBDA {
        add_pair<0>(totals[r][block], inner[r][block] + k + i, pairs + block * kBlock);
      });
    }
  }
  each_block([&](int r, int block) BATON_INLINE_LAMBDA {
    for (int v = 0; v < kBlockVecs && starts[block] >= 0; ++v)
      store(sums[r] + block * kBlock + v * kLanes, totals[r][block][0][v]);
  });
}

BATON_APART void expand(const LoraRow* rows, int count, float (*sums)[kPanel], int panel) {
  constexpr int kRun = kLanes == 16 ? 4 : 1;  // rows that together keep the multipliers busy
  for (int r = 0; r < count; ++r) {
    if (!rows[r].lora) continue;
    int same = 1;
    while (same < kRun && r + same < count && rows[r + same].lora == rows[r].lora) ++same;
    if (same == kRun) {
      expand_rows<kRun>(rows + r, sums + r, panel);
      r += kRun - 1;
    } else {
      expand_rows<1>(rows + r, sums + r, panel);
    }
  }
}

}  // namespace
}  // namespace baton
