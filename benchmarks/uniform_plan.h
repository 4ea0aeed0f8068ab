#pragma once

#include "kernels/step_plan.h"

namespace parley {

// A step in which each sequence has `past` tokens in pages of its own, and adds `new_tokens`.
inline StepPlan UniformPlan(int sequences, int past, int new_tokens, int vocab_size) {
  StepPlan plan;
  for (int sequence = 0; sequence < sequences; ++sequence) {
    const int first_row = sequence * new_tokens;
    const int end_row = first_row + new_tokens;
    plan.chunks.push_back({first_row, new_tokens, past, static_cast<int>(plan.pages.size())});
    for (int row = first_row; row < end_row; ++row) plan.tokens.push_back(row * 97 % vocab_size);
    for (int i = 0; i < past + new_tokens; i += kPageTokens) {
      plan.pages.push_back(static_cast<int>(plan.pages.size()));
    }
    plan.samples.push_back({.row = end_row - 1});
  }
  return plan;
}

}  // namespace parley
