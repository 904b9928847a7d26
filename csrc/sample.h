// Choosing a token from one row of logits. The result depends on that row and its Draw alone.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "kernels/kernels.h"

namespace baton {

struct Draw {
  int vocab;          // ids from here up are never chosen
  float temperature;  // 0 is greedy
  int top_k;          // 0 keeps all
  float top_p;
  uint64_t seed;
  uint32_t choice;
  uint32_t position;
  int logprobs;  // how many of the likeliest tokens to list; -1 for no logprobs at all
};

struct Sampled {
  int token;
  float logprob;  // before temperature, top-k and top-p
  std::vector<std::pair<int, float>> top;
};

Sampled sample(const Kernels& kernels, const float* logits, const Draw& draw);

}  // namespace baton
