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
constexpr int kTokens = 300, kPages = 10, kRotated = 32;

struct Random {
  uint32_t state = 1;
  uint32_t next() { return (state = state * 1664525 + 1013904223) >> 16; }
  float value() { return float(int(next()) - 32768) / 131072; }
  Word half() { return std::bit_cast<uint32_t>(value()) >> 16; }
};

// With these, every width of code and of run, and every kind of factor, is met.
constexpr Layout kLayouts[] = {
    {Codes::kInt, 4, 32, Scales::kInt8, Offsets::kStored},
    {Codes::kInt, 6, 16, Scales::kInt8, Offsets::kNone, 32},
    {Codes::kInt, 8, 64, Scales::kF32, Offsets::kNone, 128},
    {Codes::kInt, 4, 128, Scales::kF16, Offsets::kZeroPoints},
    {Codes::kInt, 5, 32, Scales::kF16, Offsets::kStored, 16},
    {Codes::kF16, 16},
    {Codes::kInt, 2, 16, Scales::kInt8, Offsets::kStored},
    {Codes::kInt, 3, 64, Scales::kF16, Offsets::kNone, 4},
    {Codes::kInt, 4, 32, Scales::kBf16, Offsets::kNone, 12, 24, {12, 24, 0, 7, 19, 1, 2, 3}},
    {Codes::kInt, 4, 32, Scales::kF16, Offsets::kNone, 128, 241, {1, 241, 128, 99, 200, 45}},
    {Codes::kFp8, 8},
    {Codes::kInt, 8, 32, Scales::kF16, Offsets::kNone, 128},
};

// Random codes. The factors are random too, but for an exponent that keeps the weights small.
std::vector<Word> random_words(const Matrix& matrix, Random& random) {
  const Layout& layout = matrix.layout;
  std::vector<Word> words(matrix_words(matrix));
  const size_t codes = plane_stride(matrix) * kPlanes;
  for (size_t i = 0; i < words.size(); ++i) {
    const bool bf16 = layout.codes == Codes::kBf16;
    Word word = bf16 ? random.half() : random.next();
    word |= (bf16 ? random.half() : random.next()) << 16;
    if (i < codes ? layout.codes == Codes::kF16 : layout.scales == Scales::kF16)
      word &= i < codes ? 0xb3ffb3ff : 0x93ff93ff;
    else if (i >= codes && layout.scales == Scales::kInt8)
      word &= 0x83ff83ff;
    else if (i >= codes)
      word = (word & 0x80ff80ff) | 0x3a003a00;
    words[i] = word;
  }
  return words;
}

// Odd, or zero if there was a NaN. Its first six matrices take `layouts` in turn, and KV is then
// int8. Without layouts, all is bf16.
unsigned long long run(const Kernels& kernels, const Layout* layouts) {
  const bool int8 = layouts;
  Random random;
  std::deque<std::vector<Word>> storage;
  const auto matrix = [&](int columns, int depth) {
    Matrix result{nullptr, columns + columns % kPanel, depth, layouts ? *layouts++ : Layout{}};
    result.data = storage.emplace_back(random_words(result, random)).data();
    return result;
  };
  std::vector<float> norm(kHidden), rotary(kTokens * kDim);
  for (float& value : norm) value = 1 + random.value();
  for (float& value : rotary) value = 4 * random.value();
  std::vector<int32_t> tokens(kTokens), table(kPages);
  for (int32_t& token : tokens) token = int(random.next() % kVocab);
  std::iota(table.rbegin(), table.rend(), 0);
  const size_t page_words = 2 * kKvHeads * head_words(kDim, int8);
  std::vector<Word> pages((kPages + 4) * page_words, 0xffffffff);

  Pool pool(2);
  Program program(kernels, pool);
  const int qkv_width = (kHeads + 2 * kKvHeads) * kDim;
  const int x = program.add_buffer(kHidden), qkv = program.add_buffer(qkv_width);
  const int attended = program.add_buffer(kHeads * kDim), gated = program.add_buffer(kInner);
  const int logits = program.add_buffer(kVocab);
  const auto linear = [&](int columns, Ending ending, const float* scale, int in, int out) {
    const float* bias = out == qkv ? rotary.data() : nullptr;
    program.add(
        LinearOp{{matrix(columns, program.width(in)), ending, bias}, {in, scale, 1e-5f}, out});
  };
  program.add(EmbedOp{matrix(kVocab, kHidden), x});
  linear(qkv_width, Ending::kStore, norm.data(), x, qkv);
  program.add(AttentionOp{
      kHeads,
      kKvHeads,
      kDim,
      {pages.data(), page_words, int8},
      false,
      qkv,
      attended,
      {270, norm.data(), norm.data() + kDim, 1e-5f, 0.2f, rotary.data(), kRotated, true}});
  linear(kHidden, Ending::kAdd, nullptr, attended, x);
  linear(2 * kInner, Ending::kGlu, norm.data(), x, gated);
  linear(kHidden, Ending::kAdd, nullptr, gated, x);
  linear(kVocab, Ending::kStore, norm.data(), x, logits);
  layouts = nullptr;
  const int mixed = program.add_buffer(kHidden);
  ExpertsOp mixture{{}, 2, false, {x, norm.data(), 1e-5f}, logits, mixed};
  for (Activation activation : {Activation::kSilu, Activation::kGelu, Activation::kClamped})
    mixture.experts.push_back({{{matrix(32, kHidden), Ending::kGlu, rotary.data(), activation}},
                               {matrix(kHidden, 16), Ending::kStore}});
  program.add(mixture);
  program.add(AddOp{{mixed, norm.data(), 1e-5f}, 0.3f, x});
  // Two key heads of 16, and two value heads of 80, whose state is spread over four pages.
  const int betas = program.add_buffer(16), steps = program.add_buffer(16);
  const int recurred = program.add_buffer(160), normed = program.add_buffer(160);
  const int32_t state_pages[] = {kPages + 2, kPages, kPages + 3, kPages + 1};
  const float* small = rotary.data();
  program.add(ColumnsOp{0, x, betas});
  program.add(ColumnsOp{16, x, steps});
  program.add(DeltaNetOp{{2, 2, 16, 80, 4, {small, small + 128, small + 256}, small, small + 2},
                         {pages.data(), page_words, 416, 16, 16 * 80 + 3 * 112},
                         qkv,
                         betas,
                         steps,
                         recurred});
  program.add(NormOp{norm.data(), 80, 1e-5f, recurred, normed});
  program.add(GateOp{Activation::kSigmoid, true, x, normed});
  linear(kHidden, Ending::kAdd, nullptr, normed, x);
  linear(kVocab, Ending::kAdd, norm.data(), x, logits);
  program.add(SoftcapOp{30, logits});
  // A layer like BERT's, whose result is added to the logits.
  const int placed = program.add_buffer(kHidden), centred = program.add_buffer(kHidden);
  program.add(LookupOp{small, 2, 0, placed});
  program.add(AddOp{{x}, 1, placed});
  program.add(LayerNormOp{norm.data(), small, 1e-5f, placed, centred});
  program.add(
      LinearOp{{matrix(qkv_width, kHidden), Ending::kActivated, small, Activation::kGeluErf},
               {centred},
               qkv});
  program.add(BidirectionalOp{kHeads, kKvHeads, kDim, false, qkv, attended, 9, 0, kRotated});
  linear(kVocab, Ending::kAdd, nullptr, attended, logits);

  // An adapter of every linear layer. It changes alternate blocks, at ranks 3 and 20.
  std::vector<LoraParts> loras(program.ops().size());
  for (size_t i = 0; i < loras.size(); ++i)
    if (const auto* op = std::get_if<LinearOp>(&program.ops()[i])) {
      const Matrix& weights = op->product.weights;
      const int half = weights.columns / 2;
      loras[i] = {weights.depth,
                  weights.columns,
                  {{small, small + 7, 3, half, 0.1f, 0, kPanel},
                   {small + 1, small, 20, half - kBlock, 0.01f, kBlock, kPanel}}};
    }
  program.load_adapter(0, loras);

  uint64_t hash = 0;
  const auto mix = [&](auto value) {
    hash = hash * 1099511628211 + std::bit_cast<uint32_t>(value);
  };
  // Chunks of 1, 2, 3 ... tokens meet every height of tile.
  for (int position = 0, count = 1; position < kTokens; position += count++) {
    const int32_t* live = table.data() + first_key(position, 270) / kPageTokens;
    Chunk chunk{{0, count, position}, count, false, {live}, state_pages, {state_pages}};
    chunk.second_segment = count / 2;
    chunk.adapter = count % 3 ? 0 : -1;
    const Rows rows = program.run(
        {{tokens.data() + position, size_t(count)}, rotary.data() + position * kRotated, {chunk}});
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
#ifdef __x86_64__
  isas.push_back({"avx512_emulated", &avx512_emulated});
  isas.push_back({"avx512bf16_emulated", &avx512bf16_emulated});
#endif
  for (const auto& [name, kernels] : isas)
    std::printf("%s %llu\n", name.c_str(),
                run(*kernels, nullptr) * run(*kernels, kLayouts) * run(*kernels, kLayouts + 6));
}
