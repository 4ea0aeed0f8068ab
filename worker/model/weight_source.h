#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/ops.h"
#include "worker/checkpoint/digest.h"
#include "worker/checkpoint/module.h"
#include "worker/checkpoint/part_digest.h"

namespace parley {

// Where a decoder's weights come from.
class WeightSource {
 public:
  enum class Use {
    kLayer,  // Quantized if that was asked for.
    kEdge,   // The tables, their projections, routers and the output head: left as they are.
  };

  virtual ~WeightSource() = default;

  // Whether there are weights of that name.
  virtual bool Has(const std::string& module) const = 0;

  // Of a model that ties them: whether the output head differs from the table all the same.
  virtual bool HasOwnHead(const Module& head, const Module& table) = 0;

  virtual absl::StatusOr<std::vector<float>> Gain(const std::string& module, int size) = 0;

  // Empty where the config calls for none.
  virtual absl::StatusOr<std::vector<float>> Bias(const std::string& module, int size,
                                                  bool expected) = 0;

  // The parts' outputs, one after another. Always a new object.
  virtual absl::StatusOr<std::shared_ptr<const Weights>> Matrix(std::span<const Module> parts,
                                                                Use use) = 0;

  // For an FP8 cache, if there are any. `attention` ends with a dot.
  virtual absl::StatusOr<std::optional<KvScales>> StoredKvScales(const std::string& attention,
                                                                 int kv_heads) = 0;

  // Once the whole model is read: fails if anything was left over, and adds all but the
  // matrices' bytes to the fingerprint.
  virtual absl::Status Finish(Digest& fingerprint) = 0;

  virtual std::string format() const = 0;

  // Whether its groups do not follow the order of its inputs, as with act-order.
  virtual bool ReordersInputs(const std::string& /*module*/) const { return false; }

  // From now on, Matrix may give any values outside this rank's window of each module. The windows
  // of the `checked` ranks are only hashed.
  using Windows = std::function<std::vector<Window>(const Module&)>;
  virtual void ReadOnlyWindows(int /*rank*/, const std::vector<int>& /*checked*/,
                               const Windows& /*windows*/) {}

  // These two are as TensorSet has them, or empty where there are no files.
  virtual std::map<int, PartDigest> Parts() const { return {}; }
  virtual std::string Identity() const { return ""; }
};

// A module's name after its layer's number. Empty for one outside the layers.
std::string NameInLayer(const Module& module);

// Hands one layer's arrays on to the next layer, which saves faulting in fresh memory each time.
class WeightRecycler {
 public:
  // Weights of the stacked shape. They hold the arrays of the same module in an earlier layer if
  // nobody uses those any more.
  std::shared_ptr<Weights> Next(std::span<const Module> parts, WeightSource::Use use);

 private:
  std::map<std::string, std::shared_ptr<Weights>> last_;  // By NameInLayer.
};

}  // namespace parley
