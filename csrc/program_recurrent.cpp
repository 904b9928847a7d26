// Runs a DeltaNet layer, with an item for each key head of each sequence.
#include <algorithm>
#include <cstring>

#include "program.h"

namespace baton {
namespace {

// Calls `copy(place in the pool, offset in the state, words)` for each piece of a key head's state.
void for_each_piece(const StateLayer& layer, const int32_t* pages, int key_head, auto copy) {
  for (size_t done = 0, words; done < layer.words; done += words) {
    const size_t at = layer.start + done, within = at % layer.stripe_words;
    words = std::min(layer.words - done, layer.stripe_words - within);
    Word* page = layer.pool + pages[at / layer.stripe_words] * layer.page_words;
    copy(page + key_head * layer.stripe_words + within, done, words);
  }
}

}  // namespace

Rows Program::execute(const DeltaNetOp& op, const Batch& batch) {
  const Rows qkv = buffers_[op.qkv].rows, out = resize(op.out, qkv.count);
  const Rows betas = buffers_[op.betas].rows, steps = buffers_[op.steps].rows;
  // Neighbouring items are of different sequences, so that threads get equal shares of a prompt.
  const int chunks = int(batch.chunks.size());
  pool_.each(chunks * op.net.key_heads, [&](int item) {
    const Chunk& chunk = batch.chunks[item % chunks];
    const int key_head = item / chunks;
    thread_local Scratch scratch;
    float* state = static_cast<float*>(scratch.reserve(op.state.words * sizeof(float)));
    if (chunk.span.position == 0)
      std::fill_n(state, op.state.words, 0.0f);
    else
      for_each_piece(op.state, chunk.state_in, key_head, [&](Word* piece, size_t at, size_t words) {
        std::memcpy(state + at, piece, words * sizeof(Word));
      });

    int row = chunk.span.row, end = row + chunk.span.count - int(chunk.states_out.size());
    for (const int32_t* pages : chunk.states_out) {
      const auto own = [&](Rows rows) { return rows.data + size_t(row) * rows.width; };
      const DeltaRows rows{++end - row, own(qkv),    own(betas), own(steps),
                           qkv.width,   betas.width, own(out)};
      kernels_.delta_net(op.net, rows, key_head, state);
      for_each_piece(op.state, pages, key_head, [&](Word* piece, size_t at, size_t words) {
        std::memcpy(piece, state + at, words * sizeof(Word));
      });
      row = end;
    }
  });
  return out;
}

}  // namespace baton
