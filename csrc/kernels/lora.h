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

// Adds B times one row's Ax to its sums for one panel.
BATON_INLINE void expand(const LoraRow& row, float* sums, int panel) {
  const Lora& lora = *row.lora;
  const size_t block_words = lora.rank / 2 * kBlock;
  for (int block = 2 * panel; block < 2 * panel + 2; ++block, sums += kBlock) {
    if (lora.starts[block] < 0) continue;
    const Element* inner = static_cast<const Element*>(row.inner) + lora.starts[block];
    const Word* pairs = lora.b + block * block_words;
    Vec totals[1][kBlockVecs];
    for (int v = 0; v < kBlockVecs; ++v) totals[0][v] = load(sums + v * kLanes);
    for (int k = 0; k < lora.rank; k += 2, pairs += kBlock) {
      prefetch<kBlock>(pairs + 2 * block_words);  // for the next panel
      add_pair<0>(totals, inner + k, pairs);
    }
    for (int v = 0; v < kBlockVecs; ++v) store(sums + v * kLanes, totals[0][v]);
  }
}

}  // namespace
}  // namespace baton
