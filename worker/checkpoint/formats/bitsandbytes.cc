#include <numeric>

#include "common/status.h"
#include "worker/checkpoint/formats/packed_groups.h"
#include "worker/checkpoint/formats/readers.h"
#include "worker/checkpoint/formats/scaled_bytes.h"
#include "worker/checkpoint/weight_storage.h"

namespace parley {
namespace {

constexpr int kLargestBlock = 1 << 20;

uint32_t SwapNibbles(uint32_t word) { return (word & 0x0F0F0F0F) << 4 | (word >> 4 & 0x0F0F0F0F); }

// Null unless the module has 4 bits.
const Tensor* FindState(const TensorSet& tensors, const std::string& module) {
  const std::string name = module + ".weight.quant_state.bitsandbytes__";
  const Tensor* nf4 = tensors.Find(name + "nf4");
  return nf4 != nullptr ? nf4 : tensors.Find(name + "fp4");
}

// With a threshold of 0, nothing is an outlier.
absl::Status ReadLlmInt8(TensorSet& tensors, const Module& module, float threshold,
                         Weights& weights) {
  if (const Tensor* layout = tensors.Find(module.name + ".weight_format")) {
    RETURN_IF_ERROR(tensors.Take(layout->name).status());
    if (layout->bytes.size() != 1 || layout->Load<uint8_t>(0) != 0) {
      return InvalidArgument("tensor %s names a GPU tiling; only rows are supported", layout->name);
    }
  }
  ASSIGN_OR_RETURN(Int8Weights * int8, ReadInt8Values(tensors, module, weights));
  ASSIGN_OR_RETURN(int8->scales, tensors.TakeFloats(module.name + ".SCB", {module.outputs}));
  for (float& scale : int8->scales) scale /= 127;
  if (threshold > 0) int8->outlier_threshold = threshold;
  return absl::OkStatus();
}

// Double quantization stores the blocks' scales as bytes, with a table and scales of their own.
absl::StatusOr<std::vector<float>> TakeBlockScales(TensorSet& tensors, const std::string& weight,
                                                   const Settings& state, int64_t blocks) {
  if (!state["nested_blocksize"].present()) return tensors.TakeFloats(weight + ".absmax", {blocks});
  const int64_t outer_size = state["nested_blocksize"].Integer(1, kLargestBlock);
  const auto offset = static_cast<float>(state["nested_offset"].Number(-1e30, 1e30));
  RETURN_IF_ERROR(state.status());
  ASSIGN_OR_RETURN(const Tensor* codes, tensors.Take(weight + ".absmax", DType::kU8, {blocks}));
  ASSIGN_OR_RETURN(const std::vector<float> table,
                   tensors.TakeFloats(weight + ".nested_quant_map", {256}));
  ASSIGN_OR_RETURN(const std::vector<float> outer,
                   tensors.TakeFloats(weight + ".nested_absmax", {CeilDiv(blocks, outer_size)}));
  std::vector<float> scales(blocks);
  for (int64_t i = 0; i < blocks; ++i) {
    scales[i] = table[codes->Load<uint8_t>(i)] * outer[i / outer_size] + offset;
  }
  return scales;
}

absl::Status ReadFourBits(TensorSet& tensors, const Module& module, const Tensor& json,
                          Weights& weights) {
  RETURN_IF_ERROR(tensors.Take(json.name).status());
  ASSIGN_OR_RETURN(
      const Settings state,
      Settings::Parse({reinterpret_cast<const char*>(json.bytes.data()), json.bytes.size()},
                      "tensor " + json.name));
  const std::vector<Settings> shape = state["shape"].List();
  if (shape.size() != 2 || shape[0].Integer(1, INT32_MAX) != module.outputs ||
      shape[1].Integer(1, INT32_MAX) != module.inputs) {
    state["shape"].Refuse("the config calls for " +
                          ShapeText(Shape{module.outputs, module.inputs}));
  }
  const auto block_size = static_cast<int>(state["blocksize"].Integer(1, kLargestBlock));
  RETURN_IF_ERROR(state.status());

  const std::string weight = module.name + ".weight";
  const int64_t size = int64_t{module.outputs} * module.inputs;
  const Tensor* codes = tensors.Find(weight);  // Its type and shape mean nothing.
  if (codes == nullptr) return tensors.Take(weight).status();
  if (std::ssize(codes->bytes) != size / 2) {
    return InvalidArgument("tensor %s has %d bytes, but the config calls for %d", weight,
                           codes->bytes.size(), size / 2);
  }
  RETURN_IF_ERROR(
      tensors.TakeMatrix(weight, codes->type, codes->shape, module, TensorSet::Rows::kOutputs)
          .status());
  // Blocks ignore the ends of rows. Groups of this size lie within both.
  PackedGroups packed{.bits = 4, .group_size = std::gcd(block_size, module.inputs)};
  ASSIGN_OR_RETURN(packed.table, tensors.TakeFloats(weight + ".quant_map", {16}));
  ASSIGN_OR_RETURN(const std::vector<float> scales,
                   TakeBlockScales(tensors, weight, state, CeilDiv<int64_t>(size, block_size)));
  for (int64_t i = 0; i < size; i += packed.group_size)
    packed.scales.push_back(scales[i / block_size]);
  return StoreRows(module, packed, *codes, weights, SwapNibbles);
}

class Bitsandbytes final : public WeightFormat {
 public:
  explicit Bitsandbytes(const Settings& settings)
      : threshold_(static_cast<float>(
            settings["llm_int8_threshold"].Number(0, 1e30, kUsualOutlierThreshold))) {}

  std::string name() const override { return "bitsandbytes"; }

  bool Holds(const TensorSet& tensors, const std::string& module) const override {
    return FindState(tensors, module) != nullptr || HasWeightOfType(tensors, module, DType::kI8);
  }

  absl::Status Read(TensorSet& tensors, const Module& module, Weights& weights) const override {
    const Tensor* state = FindState(tensors, module.name);
    return state != nullptr ? ReadFourBits(tensors, module, *state, weights)
                            : ReadLlmInt8(tensors, module, threshold_, weights);
  }

 private:
  const float threshold_;
};

}  // namespace

std::unique_ptr<WeightFormat> OpenBitsandbytes(const Settings& settings) {
  return std::make_unique<Bitsandbytes>(settings);
}

}  // namespace parley
