#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/ops.h"
#include "worker/checkpoint/module.h"
#include "worker/checkpoint/tensor_set.h"
#include "worker/model/adapters/peft_config.h"
#include "worker/model/config.h"

namespace parley {

// One of the decoder's products.
struct LinearSite {
  // A layer's four come first, in their order.
  enum class Role { kQkv, kAttentionOut, kMlpIn, kMlpOut, kProjection, kHead };

  const LinearOp& op;
  Role role = Role::kQkv;
  int layer = -1;             // -1 outside the layers.
  std::vector<Module> parts;  // Stacked along the outputs, and named as transformers names them.
  std::string norm;           // The module of op.norm.
};

// Reads one adapter's tensors, a product at a time, in the decoder's order.
class AdapterReader {
 public:
  virtual ~AdapterReader() = default;

  // Such as "LoRA, from PEFT".
  virtual std::string Kind() const = 0;

  // Whether it needs the values of the model's weights, and not only their shapes.
  virtual bool ReadsWeights(const TensorSet& /*tensors*/) const { return true; }

  // Whether a rank needs all of such a product's weights to get its own part of the adapter right.
  virtual bool NeedsWhole(LinearSite::Role /*role*/, const TensorSet& /*tensors*/) const {
    return false;
  }

  // Empty where the adapter leaves the product as it is.
  virtual absl::StatusOr<LinearAdapter> ReadLinear(const LinearSite& site, TensorSet& tensors) = 0;

  // For the attention that follows `qkv`, of which ReadLinear gave `adapted`.
  virtual absl::StatusOr<AttentionAdapter> ReadPrefix(const LinearSite& /*qkv*/,
                                                      const LinearAdapter& /*adapted*/,
                                                      TensorSet& /*tensors*/) {
    return AttentionAdapter();
  }
};

// A reader keeps a reference to `config`.
absl::StatusOr<std::unique_ptr<AdapterReader>> OpenLora(const PeftConfig& peft);
absl::StatusOr<std::unique_ptr<AdapterReader>> OpenAdaptionPrompt(const PeftConfig& peft,
                                                                  const ModelConfig& config);
// `old_litgpt` says that litgpt trained it before December 2024, which a v1 file does not show.
absl::StatusOr<std::unique_ptr<AdapterReader>> OpenLlamaAdapter(const TensorSet& tensors,
                                                                const ModelConfig& config,
                                                                bool old_litgpt);

}  // namespace parley
