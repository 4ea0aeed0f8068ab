#pragma once

#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/model/adapters/adapter.h"
#include "worker/model/adapters/adapter_files.h"

namespace parley {

// The adapters of one model. They are attached to its operations on the way to the back end, so
// they wrap each product whatever its weights are. Every error names the adapter.
class AdapterSet {
 public:
  // Keeps a reference to `config`. An adapter's place in `options` is its SequenceChunk::adapter.
  static absl::StatusOr<AdapterSet> Open(std::span<const AdapterOption> options,
                                         const ModelConfig& config);

  // If not, the weights that Attach gets may be shapes without values.
  bool ReadsWeights() const;

  // As AdapterReader has it, for any of them.
  bool NeedsWhole(LinearSite::Role role) const;

  // Takes what one call of a Decoder returned.
  absl::Status Attach(std::span<Op> ops);

  // Once the whole model has passed: fails if a tensor was left over.
  absl::StatusOr<std::vector<LoadedAdapter>> Finish() const;

 private:
  struct Entry {
    AdapterOption option;
    AdapterFiles files;
  };

  explicit AdapterSet(const ModelConfig& config) : config_(&config) {}

  const ModelConfig* config_;
  std::vector<Entry> entries_;
};

}  // namespace parley
