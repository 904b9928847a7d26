// Choosing a token from one row of logits. The result depends on the arguments alone.
#pragma once

#include <cstdint>
#include <span>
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
  float min_p = 0;
  int forced = -1;  // if this is a token, nothing is drawn: it is only scored
};

// Changes to the logits before a draw, in the order in which they are made.
struct Edits {
  std::vector<std::pair<int, float>> bias;
  std::vector<int> history;  // the prompt and then the output
  size_t prompt_length;
  float repetition, frequency, presence;
  std::span<const uint8_t> mask;  // a bit for each id that is allowed; empty allows all
  std::vector<int> banned;        // unless nothing else is allowed
};

struct Sampled {
  int token;
  float logprob;  // of the model's own logits, as are the next two
  int rank;       // from 1
  std::vector<std::pair<int, float>> top;
};

Sampled sample(const Kernels& kernels, const float* logits, const Draw& draw,
               const Edits* edits = nullptr);

}  // namespace baton
