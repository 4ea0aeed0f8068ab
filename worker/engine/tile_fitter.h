#pragma once

#include <cstdint>

#include "absl/container/flat_hash_map.h"
#include "absl/time/time.h"

namespace parley {

// A GPU multiplies rows a tile at a time, so where products bound a step, 520 sequences take as
// long as 768. All of them then go faster if a few sit out each step in turn. Where memory or
// latency bounds it they do not, so this goes by the times of recent steps.
class TileFitter {
 public:
  static constexpr int kTileRows = 256;

  // How many of the sequences of a step that only decodes should run.
  int Fit(int sequences) const;
  // For each such step.
  void Record(int sequences, absl::Duration time);

 private:
  struct Timing {
    absl::Duration time;
    int64_t step = 0;
  };

  // Null if no recent step had that many tiles.
  const Timing* Recent(int tiles) const;

  absl::flat_hash_map<int, Timing> by_tiles_;
  int64_t steps_ = 0;
};

}  // namespace parley
