#include "adapter.h"

#include <algorithm>
#include <bit>

namespace baton {
namespace {

constexpr int round_up(int value, int unit) { return divide_up(value, unit) * unit; }

// To nearest, ties to even.
Word to_bf16(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

Word pair_of(float even, float odd) { return to_bf16(even) | to_bf16(odd) << 16; }

// Where each of a `Lora`'s arrays starts, and where they end, in words. A comes first.
struct Places {
  size_t b, scales, starts, end;

  Places(const LoraParts& op, const Lora& lora)
      : b(size_t(lora.inner) * op.depth / 2),
        scales(b + size_t(lora.rank) * op.columns / 2),
        starts(scales + lora.inner),
        end(starts + round_up(op.columns / kBlock, 16)) {}
};

// Fills `words`, and points `lora` at them. Its sizes are already set.
void pack(const LoraParts& op, Word* words, Lora& lora) {
  const Places places(op, lora);
  Word *a = words, *b = words + places.b;
  float* scales = reinterpret_cast<float*>(words + places.scales);
  int32_t* starts = reinterpret_cast<int32_t*>(words + places.starts);
  std::fill_n(words, places.scales, 0);
  std::fill_n(scales, lora.inner, 0.0f);
  std::fill_n(starts, op.columns / kBlock, -1);
  lora = {lora.rank, lora.inner, a, scales, b, starts};

  int start = 0;
  for (const LoraPart& part : op.parts) {
    for (int i = 0; i < part.rank; ++i) {
      const int column = start + i, first = column / kPanel * kPanel;
      const size_t width = std::min(kPanel, lora.inner - first);
      const float* from = part.a + size_t(i) * op.depth;
      Word* to = a + size_t(first) * op.depth / 2 + column % kPanel;
      for (int k = 0; k < op.depth; k += 2, to += width) *to = pair_of(from[k], from[k + 1]);
      scales[column] = part.scale;
    }
    for (int output = 0; output < part.outputs; ++output) {
      const size_t column = part.column + output / kBlock * part.leap + output % kBlock;
      const float* from = part.b + size_t(output) * part.rank;
      Word* to = b + column / kPanel * lora.rank / 2 * kPanel + column % kPanel;
      for (int k = 0; k < part.rank; k += 2, to += kPanel)
        *to = pair_of(from[k], k + 1 < part.rank ? from[k + 1] : 0);
      starts[column / kBlock] = start;
    }
    start += lora.rank;
  }
}

}  // namespace

Adapter::Adapter(std::span<const LoraParts> ops, Pool& pool) : loras_(ops.size()) {
  std::vector<size_t> offsets{0};
  for (size_t i = 0; i < ops.size(); ++i) {
    Lora& lora = loras_[i];
    for (const LoraPart& part : ops[i].parts)
      lora.rank = std::max(lora.rank, round_up(part.rank, kRankUnit));
    lora.inner = round_up(lora.rank * int(ops[i].parts.size()), kBlock);
    offsets.push_back(offsets.back() + Places(ops[i], lora).end);
  }
  Word* words = static_cast<Word*>(memory_.reserve(offsets.back() * sizeof(Word)));
  pool.each(int(ops.size()), [&](int i) {
    if (loras_[i].rank) pack(ops[i], words + offsets[i], loras_[i]);
  });
}

}  // namespace baton
