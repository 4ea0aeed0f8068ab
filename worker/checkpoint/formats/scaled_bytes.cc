#include "worker/checkpoint/formats/scaled_bytes.h"

#include <algorithm>
#include <atomic>

#include "common/status.h"
#include "worker/checkpoint/formats/packed_groups.h"
#include "worker/checkpoint/parallel.h"
#include "worker/checkpoint/weight_storage.h"

namespace parley {
namespace {

constexpr int64_t kBytesPerTask = 1 << 17;

// Calls work(first, count) on each output's bytes within the window, in parallel.
void ForEachRun(const Module& module, absl::FunctionRef<void(int64_t, int64_t)> work) {
  const Window window = module.window();
  ForEachRange(window.outputs, CeilDiv<int64_t>(kBytesPerTask, module.inputs),
               [&](int64_t begin, int64_t end) {
                 for (int64_t output = begin; output < end; ++output) {
                   work(output * module.inputs + window.inputs.first, window.inputs.size());
                 }
               });
}

absl::StatusOr<const Tensor*> TakeBytes(TensorSet& tensors, const Module& module, DType type) {
  ASSIGN_OR_RETURN(const Tensor* values, tensors.TakeMatrix(module.name + ".weight", type,
                                                            {module.outputs, module.inputs}, module,
                                                            TensorSet::Rows::kOutputs));
  if (type != DType::kFp8) return values;
  std::atomic<bool> finite = true;
  ForEachRun(module, [&](int64_t first, int64_t count) {
    for (const int not_a_number : {0x7F, 0xFF}) {
      if (std::memchr(&values->bytes[first], not_a_number, count) != nullptr) finite = false;
    }
  });
  if (!finite) return NotFinite(*values);
  return values;
}

template <typename Kind>
absl::StatusOr<Kind*> ReadValues(TensorSet& tensors, const Module& module, DType type,
                                 Kind& (*make)(Weights&), Weights& weights) {
  ASSIGN_OR_RETURN(const Tensor* values, TakeBytes(tensors, module, type));
  Kind& kind = make(weights);
  ForEachRun(module, [&](int64_t first, int64_t count) {
    std::memcpy(&kind.values[first], &values->bytes[first], count);
  });
  return &kind;
}

template <typename Kind>
absl::StatusOr<Kind*> WithScales(absl::StatusOr<Kind*> read, TensorSet& tensors,
                                 const Module& module, bool static_inputs) {
  ASSIGN_OR_RETURN(Kind * kind, std::move(read));
  ASSIGN_OR_RETURN(kind->scales,
                   tensors.TakeOneOrEach(module.name + ".weight_scale", module.outputs));
  if (static_inputs) {
    ASSIGN_OR_RETURN(kind->input_scale, TakeScale(tensors, module.name + ".input_scale"));
  }
  return kind;
}

uint32_t Add128ToEachByte(uint32_t word) { return word ^ 0x80808080; }

}  // namespace

bool HasWeightOfType(const TensorSet& tensors, const std::string& module, DType type) {
  const Tensor* weight = tensors.Find(module + ".weight");
  return weight != nullptr && weight->type == type;
}

absl::StatusOr<float> TakeScale(TensorSet& tensors, const std::string& name) {
  ASSIGN_OR_RETURN(const std::vector<float> scale, tensors.TakeFloats(name, {1}));
  if (scale[0] <= 0) return InvalidArgument("tensor %s is %g; it must be positive", name, scale[0]);
  return scale[0];
}

absl::StatusOr<Fp8Weights*> ReadFp8(TensorSet& tensors, const Module& module, bool static_inputs,
                                    Weights& weights) {
  return WithScales(ReadValues(tensors, module, DType::kFp8, MakeFp8, weights), tensors, module,
                    static_inputs);
}

absl::StatusOr<Int8Weights*> ReadInt8(TensorSet& tensors, const Module& module, bool static_inputs,
                                      Weights& weights) {
  return WithScales(ReadInt8Values(tensors, module, weights), tensors, module, static_inputs);
}

absl::StatusOr<Int8Weights*> ReadInt8Values(TensorSet& tensors, const Module& module,
                                            Weights& weights) {
  return ReadValues(tensors, module, DType::kI8, MakeInt8, weights);
}

std::optional<BlockShape> ReadBlockShape(const Settings& pair) {
  constexpr int kLargestBlock = 1 << 20;
  const std::vector<Settings> sizes = pair.List();
  if (sizes.size() == 2) {
    return BlockShape{static_cast<int>(sizes[0].Integer(1, kLargestBlock)),
                      static_cast<int>(sizes[1].Integer(1, kLargestBlock))};
  }
  if (pair.present()) pair.Refuse("it must be two numbers");
  return std::nullopt;
}

absl::Status ReadByteBlocks(TensorSet& tensors, const Module& module, DType type,
                            const std::string& scales_name, BlockShape block, Weights& weights) {
  ASSIGN_OR_RETURN(const Tensor* values, TakeBytes(tensors, module, type));
  const int64_t groups = CeilDiv(module.inputs, block.inputs);
  ASSIGN_OR_RETURN(
      const std::vector<float> scales,
      tensors.TakeFloats(scales_name, {CeilDiv(module.outputs, block.outputs), groups}));
  PackedGroups packed{.bits = 8, .group_size = std::min(block.inputs, module.inputs)};
  for (int64_t n = 0; n < module.outputs; ++n) {
    for (int64_t group = 0; group < groups; ++group) {
      packed.scales.push_back(scales[n / block.outputs * groups + group]);
    }
  }
  if (type == DType::kFp8) return StoreRows(module, packed, *values, weights);
  packed.zeros.assign(packed.scales.size(), 128);
  return StoreRows(module, packed, *values, weights, Add128ToEachByte);
}

}  // namespace parley
