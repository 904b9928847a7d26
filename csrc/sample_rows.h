// Checks what Python asks of the sampler, and shares the rows out among the threads.
#pragma once

#include "arguments.h"
#include "sample.h"

namespace baton {
namespace {

using DrawFields =
    std::tuple<int, float, int, float, uint64_t, uint32_t, uint32_t, int, float, int>;
using EditFields = std::tuple<std::vector<std::pair<int, float>>, std::vector<int>, size_t, float,
                              float, float, nb::bytes, std::vector<int>>;
// Each is a row of the logits, with its draw and its edits.
using SampleRequests = std::vector<std::tuple<size_t, DrawFields, std::optional<EditFields>>>;

Edits read_edits(EditFields& fields, int vocab) {
  auto& [bias, history, prompt_length, repetition, frequency, presence, mask, banned] = fields;
  const auto natural = [](int id) { return id >= 0; };
  require(std::ranges::all_of(history, natural) && std::ranges::all_of(banned, natural) &&
              std::ranges::all_of(bias, natural, &std::pair<int, float>::first),
          "a token is outside the vocabulary");
  require(mask.size() == 0 || mask.size() * 8 >= size_t(vocab), "the mask is too short");
  return {std::move(bias),
          std::move(history),
          prompt_length,
          std::max(repetition, 1e-30f),
          frequency,
          presence,
          {static_cast<const uint8_t*>(mask.data()), mask.size()},
          std::move(banned)};
}

auto sample_rows(const Kernels& kernels, Pool& pool, Floats logits, SampleRequests requests) {
  std::vector<Draw> draws;
  std::vector<std::optional<Edits>> edits;
  for (auto& [row, fields, edit] : requests) {
    const Draw draw = std::apply([](auto... field) { return Draw{field...}; }, fields);
    require(row < logits.shape(0), "no such row");
    require(draw.vocab > 0 && size_t(draw.vocab) <= logits.shape(1), "the row is too short");
    require(draw.forced < int(logits.shape(1)), "a token is outside the vocabulary");
    require(draw.temperature >= 0, "the temperature is negative");
    draws.push_back(draw);
    edits.push_back(edit ? std::optional(read_edits(*edit, draw.vocab)) : std::nullopt);
  }
  std::vector<std::tuple<int, float, std::vector<std::pair<int, float>>, int>> results(
      draws.size());
  {
    nb::gil_scoped_release release;
    pool.each(int(draws.size()), [&](int i) {
      const float* row = logits.data() + std::get<0>(requests[i]) * logits.shape(1);
      auto [token, logprob, rank, top] =
          sample(kernels, row, draws[i], edits[i] ? &*edits[i] : nullptr);
      results[i] = {token, logprob, std::move(top), rank};
    });
  }
  return results;
}

}  // namespace
}  // namespace baton
