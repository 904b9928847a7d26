#include "program.h"

#include <algorithm>
#include <chrono>
#include <cstring>

namespace baton {

int Program::add_buffer(int width) {
  buffers_.push_back({{}, {nullptr, 0, width}});
  return int(buffers_.size()) - 1;
}

void Program::add(const Op& op) {
  ops_.push_back(op);
  seconds_.push_back(0);
}

Rows& Program::resize(int buffer, int count) {
  auto& [memory, rows] = buffers_[buffer];
  rows.data = static_cast<float*>(memory.reserve(sizeof(float) * count * rows.width));
  rows.count = count;
  return rows;
}

Rows Program::run(const Batch& batch) {
  Rows last{};
  auto before = std::chrono::steady_clock::now();
  group_by_adapter(batch);
  for (current_ = 0; current_ < ops_.size(); ++current_) {
    last = std::visit([&](const auto& op) { return execute(op, batch); }, ops_[current_]);
    const auto after = std::chrono::steady_clock::now();
    seconds_[current_] += std::chrono::duration<double>(after - before).count();
    before = after;
  }
  return last;
}

Rows Program::execute(const EmbedOp& op, const Batch& batch) {
  const Rows out = resize(op.out, int(batch.tokens.size()));
  pool_.each(out.count, [&](int row) {
    kernels_.read_column(op.table, batch.tokens[row], out.data + size_t(row) * out.width);
  });
  return out;
}

Rows Program::execute(const LookupOp& op, const Batch& batch) {
  const Rows out = resize(op.out, int(batch.tokens.size()));
  const size_t width = out.width;
  pool_.each(int(batch.chunks.size()), [&](int number) {
    const Chunk& chunk = batch.chunks[number];
    int next = op.offset + chunk.span.position;
    for (int i = 0; i < chunk.span.count; ++i) {
      const bool second = chunk.second_segment && i >= chunk.second_segment;
      const int token = batch.tokens[chunk.span.row + i], padding = op.offset - 1;
      const int entry = op.segments ? second && op.segments > 1 : token == padding ? token : next++;
      std::copy_n(op.table + entry * width, width, out.data + (chunk.span.row + i) * width);
    }
  });
  return out;
}

Rows Program::execute(const MediaOp& op, const Batch& batch) {
  const Rows rows = buffers_[op.buffer].rows;
  const size_t width = rows.width;
  for (const Media& media : batch.media)
    for (int i = 0; i < media.count; ++i) {
      const float* from = media.data + i * media.width + op.slice * width;
      float* to = rows.data + (media.row + i) * width;
      if (op.slice == 0)
        std::copy_n(from, width, to);
      else
        for (size_t k = 0; k < width; ++k) to[k] += from[k];
    }
  return rows;
}

Rows Program::execute(const NormOp& op, const Batch&) {
  const Rows in = buffers_[op.in].rows, out = resize(op.out, in.count);
  pool_.each(in.count, [&](size_t row) {
    for (size_t at = row * in.width; at < (row + 1) * in.width; at += op.width)
      kernels_.normalise(in.data + at, op.norm, op.width, op.epsilon, out.data + at);
  });
  return out;
}

Rows Program::execute(const LayerNormOp& op, const Batch&) {
  const Rows in = buffers_[op.in].rows, out = resize(op.out, in.count);
  pool_.each(in.count, [&](size_t row) {
    const size_t at = row * in.width;
    kernels_.layer_norm(in.data + at, op.scale, op.bias, in.width, op.epsilon, out.data + at);
  });
  return out;
}

Rows Program::execute(const AddOp& op, const Batch&) {
  const Rows in = buffers_[op.in.buffer].rows, out = buffers_[op.out].rows;
  pool_.each(out.count, [&](size_t row) {
    const float* from = in.data + row * in.width;
    if (op.in.norm) {
      thread_local Scratch scratch;
      float* normalised = static_cast<float*>(scratch.reserve(out.width * sizeof(float)));
      kernels_.normalise(from, op.in.norm, out.width, op.in.epsilon, normalised);
      from = normalised;
    }
    float* to = out.data + row * out.width;
    for (int i = 0; i < out.width; ++i) to[i] += op.factor * from[i];
  });
  return out;
}

Rows Program::execute(const ScaleOp& op, const Batch&) {
  const Rows rows = buffers_[op.buffer].rows;
  pool_.each(rows.count, [&](size_t row) {
    for (float& value : std::span(rows.data + row * rows.width, rows.width)) value *= op.factor;
  });
  return rows;
}

Rows Program::execute(const GateOp& op, const Batch&) {
  const Rows gates = buffers_[op.gates].rows, rows = buffers_[op.buffer].rows;
  pool_.each(rows.count, [&](size_t row) {
    kernels_.gate(op.activation, gates.data + row * gates.width, op.single,
                  rows.data + row * rows.width, rows.width);
  });
  return rows;
}

Rows Program::execute(const SoftcapOp& op, const Batch&) {
  const Rows rows = buffers_[op.buffer].rows;
  pool_.each(rows.count, [&](size_t row) {
    kernels_.softcap(rows.data + row * rows.width, rows.width, op.cap);
  });
  return rows;
}

Rows Program::execute(const ColumnsOp& op, const Batch&) {
  const Rows in = buffers_[op.in].rows, out = resize(op.out, in.count);
  for (size_t row = 0; row < size_t(in.count); ++row)
    std::copy_n(in.data + row * in.width + op.start, out.width, out.data + row * out.width);
  return out;
}

Rows Program::execute(const KeepWantedOp& op, const Batch& batch) {
  Rows& rows = buffers_[op.buffer].rows;
  const size_t width = rows.width;
  rows.count = 0;
  for (const Chunk& chunk : batch.chunks) {
    const int wanted = chunk.wanted;
    std::memmove(rows.data + rows.count * width,
                 rows.data + (chunk.span.row + chunk.first_wanted()) * width,
                 wanted * width * sizeof(float));
    rows.count += wanted;
  }
  return rows;
}

Rows Program::execute(const TakePooledOp& op, const Batch& batch) {
  Rows& rows = buffers_[op.buffer].rows;
  Rows& out = resize(op.out, rows.count);
  const size_t width = rows.width;
  const float* row = rows.data;
  rows.count = out.count = 0;
  for (const Chunk& chunk : batch.chunks)
    for (int i = 0; i < chunk.wanted; ++i, row += width) {
      Rows& to = chunk.pooled ? out : rows;
      std::memmove(to.data + to.count++ * width, row, width * sizeof(float));
    }
  return rows;
}

}  // namespace baton
