#pragma once

#include <cstdint>
#include <limits>
#include <vector>

#include "kernels/sampling.h"

namespace parley {

// Position p of a sequence lives in slot p % kPageTokens of its page p / kPageTokens. A page id
// names that page in every layer.
inline constexpr int kPageTokens = 64;

inline constexpr int32_t kNeverHidden = std::numeric_limits<int32_t>::max();

// Stands in StepPlan::tokens for the token that the step before draws for its sample `index`, so
// that a step can be planned before that one ends. The function is its own inverse.
constexpr int32_t PendingToken(int32_t index) { return -1 - index; }

// A run of consecutive tokens of one sequence.
struct SequenceChunk {
  int32_t first_row = 0;
  int32_t num_rows = 0;
  int32_t first_position = 0;  // Earlier steps wrote the KV of every position before it.
  int32_t first_page = 0;      // Where its page table starts in StepPlan::pages.
  // Where its first_position + num_rows entries start in StepPlan::hidden_from, or -1.
  int32_t first_hidden = -1;
  int32_t adapter = -1;  // Indexes each operation's `adapters`; -1 for the base model.
};

// Copies a whole page in every layer.
struct PageCopy {
  int32_t from = 0;
  int32_t to = 0;
};

// One forward pass, as flat arrays.
struct StepPlan {
  std::vector<int32_t> tokens;        // One for each row; at least one.
  std::vector<SequenceChunk> chunks;  // In row order, covering every row.
  std::vector<int32_t> pages;
  // For each key, the first position that no longer sees it. Always above the key's own.
  std::vector<int32_t> hidden_from;
  std::vector<SampleRequest> samples;  // In row order; a row may appear twice.
  std::vector<PenaltyEntry> penalties;
  // Done before the pass. No copy's `to` is another's `from`.
  std::vector<PageCopy> copies;
  int32_t num_masks = 0;  // If above 0, the step draws its tokens only after Backend::SetMasks.
  // If not, only the KV and the samples matter, and the last layer may leave out other rows.
  bool keeps_buffers = true;
};

// The most that one plan may hold. Back ends allocate for it once.
struct StepLimits {
  int max_context = 0;  // Positions in one sequence.
  int rows = 0;
  int chunks = 0;  // Bounds the copies and the masks too.
  int samples = 0;
  int hidden_entries = 0;
  int penalty_entries = 0;
};

}  // namespace parley
