#include "worker/engine/tile_fitter.h"

#include "kernels/numeric.h"

namespace parley {
namespace {

// Contexts grow and change, so the way that lost is tried again after this many steps.
constexpr int kStepsUntilStale = 64;
// Sitting out makes a stream uneven, so it must be worth it.
constexpr double kLeastGain = 1.03;

}  // namespace

int TileFitter::Fit(int sequences) const {
  const int tiles = sequences / kTileRows;
  const int fitted = tiles * kTileRows;
  if (tiles == 0 || fitted == sequences || sequences - fitted > kTileRows / 2) return sequences;
  const Timing* all = Recent(tiles + 1);
  if (all == nullptr) return sequences;
  const Timing* fewer = Recent(tiles);
  if (fewer == nullptr) return fitted;
  return all->time / sequences > kLeastGain * fewer->time / fitted ? fitted : sequences;
}

void TileFitter::Record(int sequences, absl::Duration time) {
  ++steps_;
  const int tiles = CeilDiv(sequences, kTileRows);
  // A half-empty first tile is a smaller one, and says nothing of a full one's time.
  if (sequences > kTileRows / 2) by_tiles_[tiles] = {time, steps_};
}

const TileFitter::Timing* TileFitter::Recent(int tiles) const {
  const auto found = by_tiles_.find(tiles);
  const bool recent = found != by_tiles_.end() && steps_ - found->second.step < kStepsUntilStale;
  return recent ? &found->second : nullptr;
}

}  // namespace parley
