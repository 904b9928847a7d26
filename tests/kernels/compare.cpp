// Runs one made-up decoder layer on each instruction set, and prints a hash of the results' bits.
#include <bit>
#include <cstdio>
#include <deque>
#include <numeric>

#include "isa.h"
#include "program.h"
#include "sample.h"

namespace baton {
extern const Kernels avx512_emulated, avx512bf16_emulated;
}
using namespace baton;

namespace {

constexpr int kVocab = 224, kHidden = 112, kInner = 176, kHeads = 6, kKvHeads = 2, kDim = 48;
constexpr int kTokens = 300, kPages = 10;

struct Random {
  uint32_t state = 1;
  uint32_t next() { return (state = state * 1664525 + 1013904223) >> 16; }
  float value() { return float(int(next()) - 32768) / 131072; }
  Word half() { return std::bit_cast<uint32_t>(value()) >> 16; }
};

// Odd, or zero if there was a NaN. `int8` is for the weights and the KV alike.
unsigned long long run(const Kernels& kernels, bool int8) {
  Random random;
  std::deque<std::vector<Word>> storage;
  const auto matrix = [&](int columns, int depth) {
    columns += columns % kPanel;
    Matrix result{nullptr, columns, depth, int8};
    auto& words = storage.emplace_back(matrix_words(result));
    for (size_t i = 0; i < words.size(); ++i) {
      words[i] = int8 ? random.next() : random.half();
      words[i] |= (int8 ? random.next() : random.half()) << 16;
      if (int8 && i >= plane_stride(result) * kPlanes)
        words[i] = std::bit_cast<Word>(random.value() / 64);
    }
    result.data = words.data();
    return result;
  };
  std::vector<float> norm(kHidden), rotary(kTokens * kDim);
  for (float& value : norm) value = 1 + random.value();
  for (float& value : rotary) value = 4 * random.value();
  std::vector<int32_t> tokens(kTokens), table(kPages);
  for (int32_t& token : tokens) token = int(random.next() % kVocab);
  std::iota(table.rbegin(), table.rend(), 0);
  const size_t page_words = 2 * kKvHeads * head_words(kDim, int8);
  std::vector<Word> pages(kPages * page_words, 0xffffffff);

  Pool pool(2);
  Program program(kernels, pool);
  const int qkv_width = (kHeads + 2 * kKvHeads) * kDim;
  const int x = program.add_buffer(kHidden), qkv = program.add_buffer(qkv_width);
  const int attended = program.add_buffer(kHeads * kDim), gated = program.add_buffer(kInner);
  const int logits = program.add_buffer(kVocab);
  const auto linear = [&](int columns, Ending ending, const float* scale, int in, int out) {
    program.add(LinearOp{matrix(columns, program.width(in)), ending, scale, 1e-5f, in, out,
                         out == qkv ? rotary.data() : nullptr});
  };
  program.add(EmbedOp{matrix(kVocab, kHidden), x});
  linear(qkv_width, Ending::kStore, norm.data(), x, qkv);
  program.add(AttentionOp{kHeads,
                          kKvHeads,
                          kDim,
                          {pages.data(), page_words, int8},
                          false,
                          qkv,
                          attended,
                          {270, norm.data(), norm.data() + kDim, 1e-5f}});
  linear(kHidden, Ending::kAdd, nullptr, attended, x);
  linear(2 * kInner, Ending::kSwiglu, norm.data(), x, gated);
  linear(kHidden, Ending::kAdd, nullptr, gated, x);
  linear(kVocab, Ending::kStore, norm.data(), x, logits);

  uint64_t hash = 0;
  const auto mix = [&](auto value) {
    hash = hash * 1099511628211 + std::bit_cast<uint32_t>(value);
  };
  // Chunks of 1, 2, 3 ... tokens meet every height of tile.
  for (int position = 0, count = 1; position < kTokens; position += count++) {
    const Rows rows = program.run({{tokens.data() + position, size_t(count)},
                                   rotary.data() + position * kDim,
                                   {{{0, count, position, table.data()}, count}}});
    for (int i = 0; i < rows.count * rows.width; ++i) {
      if (rows.data[i] != rows.data[i]) return 0;
      mix(rows.data[i]);
    }
    const Sampled sampled =
        sample(kernels, rows.data, {kVocab - 3, 0.9f, 50, 0.9f, 7, 0, uint32_t(position), 2});
    mix(sampled.token);
    mix(sampled.logprob);
  }
  return hash << 1 | 1;
}

}  // namespace

int main() {
  auto isas = supported_isas();
  isas.push_back({"avx512_emulated", &avx512_emulated});
  isas.push_back({"avx512bf16_emulated", &avx512bf16_emulated});
  for (const Isa& isa : isas)
    std::printf("%s %llu\n", isa.name.c_str(), run(*isa.kernels, false) * run(*isa.kernels, true));
}
