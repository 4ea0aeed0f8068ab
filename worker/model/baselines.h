#pragma once

#include <cstdint>
#include <future>
#include <span>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/model/kernel_check.h"
#include "worker/model/loader.h"

namespace parley {

// What the quality check holds a served model to. It comes from the files and the CPU alone, so
// threads work it out while the model is still loading. The getters wait for them.
class Baselines {
 public:
  // `model` needs no more than its config, KV scales and probe_input. With no `passage`, it makes
  // up token ids.
  Baselines(const LoadedModel& model, std::span<const int32_t> passage);

  const absl::StatusOr<LayerOutputs>& plain_layer() const { return plain_layer_.get(); }

  // The opening of the passage. Empty unless Parley quantizes the weights or the cache.
  std::span<const int32_t> tokens() const { return tokens_; }
  // [tokens - 1, vocabulary], from the checkpoint as it is with a BF16 cache.
  const absl::StatusOr<std::vector<float>>& exact_logits() const { return exact_logits_.get(); }

 private:
  std::vector<int32_t> tokens_;
  std::shared_future<absl::StatusOr<LayerOutputs>> plain_layer_;
  std::shared_future<absl::StatusOr<std::vector<float>>> exact_logits_;
  // Last, so that they end first. The exact run stops at its next layer.
  std::jthread plain_thread_;
  std::jthread exact_thread_;
};

}  // namespace parley
