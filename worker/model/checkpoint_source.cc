#include "worker/model/checkpoint_source.h"

#include <algorithm>
#include <atomic>

#include "common/status.h"
#include "worker/checkpoint/formats/stack.h"
#include "worker/checkpoint/parallel.h"
#include "worker/checkpoint/weight_files.h"

namespace parley {
namespace {

constexpr int kOutputsPerTask = 16;

// Tensors that hold nothing learned, and scales for an FP8 cache, which a BF16 one does not use.
constexpr std::string_view kUnneededSuffixes[] = {".rotary_emb.inv_freq",
                                                  ".attn.bias",
                                                  ".attn.masked_bias",
                                                  "decoder.version",
                                                  ".k_scale",
                                                  ".v_scale",
                                                  ".kv_scale",
                                                  ".k_proj.output_scale",
                                                  ".v_proj.output_scale"};

// Gemma 3's models for images.
constexpr std::string_view kUnneededModules[] = {"vision_tower.", "multi_modal_projector."};

bool IsUnneeded(std::string_view name) {
  if (name.starts_with("model.")) name.remove_prefix(std::size("model.") - 1);
  return std::ranges::any_of(kUnneededSuffixes, [&](auto end) { return name.ends_with(end); }) ||
         std::ranges::any_of(kUnneededModules, [&](auto start) { return name.starts_with(start); });
}

// Of keys and values, as each writer names them within the attention module.
constexpr std::pair<const char*, const char*> kKvScaleNames[] = {
    {"k_scale", "v_scale"},
    {"k_proj.k_scale", "v_proj.v_scale"},
    {"k_proj.output_scale", "v_proj.output_scale"},
    {"kv_scale", "kv_scale"}};

// Reads one task's outputs as rows of `block`. Returns false if a value is not finite.
bool ReadOutputs(const Tensor& tensor, const Module& module, int64_t first,
                 std::span<float> block) {
  const Span inputs = module.window().inputs;
  if (inputs.size() < module.inputs) std::ranges::fill(block, 0);
  if (!module.transposed) {
    for (size_t i = inputs.first; i < block.size(); i += module.inputs) {
      if (!ToFloats(tensor, first * module.inputs + i, block.subspan(i, inputs.size())))
        return false;
    }
    return true;
  }
  float storage[kOutputsPerTask];
  const std::span<float> column(storage, block.size() / module.inputs);
  for (int64_t input = inputs.first; input < inputs.end; ++input) {
    if (!ToFloats(tensor, input * module.outputs + first, column)) return false;
    for (size_t row = 0; row < column.size(); ++row) {
      block[row * module.inputs + input] = column[row];
    }
  }
  return true;
}

absl::Status Convert(const Tensor& tensor, const Module& module, int first_output,
                     Weights& weights) {
  std::atomic<bool> finite = true;
  ForEachRange(module.window().outputs, kOutputsPerTask, [&](int64_t begin, int64_t end) {
    thread_local std::vector<float> block;
    block.resize((end - begin) * module.inputs);
    if (!ReadOutputs(tensor, module, begin, block)) {
      finite = false;
      return;
    }
    for (int64_t row = begin; row < end; ++row) {
      StoreOutput(std::span(block).subspan((row - begin) * module.inputs, module.inputs),
                  static_cast<int>(first_output + row), weights);
    }
  });
  return finite ? absl::OkStatus() : NotFinite(tensor);
}

// A scale must be made from all the values that it is for, whichever rank keeps them.
void WidenToWholeGroups(TargetKind target, Module& module) {
  if (target == TargetKind::kBf16) return;
  const int group = target == TargetKind::kInt4 ? Int4GroupSize(module.inputs) : module.inputs;
  for (Window& window : module.windows) window.inputs = window.inputs.Aligned(group, module.inputs);
}

class CheckpointSource final : public WeightSource {
 public:
  CheckpointSource(TensorSet tensors, std::unique_ptr<WeightFormat> format, TargetKind target)
      : tensors_(std::move(tensors)), format_(std::move(format)), target_(target) {}

  bool Has(const std::string& module) const override {
    return tensors_.Find(module + ".weight") != nullptr || IsQuantized(module);
  }

  bool HasOwnHead(const Module& head, const Module& table) override {
    if (IsQuantized(head.name)) return true;
    if (!Has(head.name)) return false;
    const auto first = tensors_.Take(head.name + ".weight");
    const auto second = tensors_.Take(table.name + ".weight");
    const bool differ =
        !first.ok() || !second.ok() || (*first)->bytes.size() != (*second)->bytes.size() ||
        std::memcmp((*first)->bytes.data(), (*second)->bytes.data(), (*first)->bytes.size()) != 0;
    tensors_.ReleaseTaken();
    return differ;
  }

  absl::StatusOr<std::vector<float>> Gain(const std::string& module, int size) override {
    return tensors_.TakeFloats(module + ".weight", {size});
  }

  absl::StatusOr<std::vector<float>> Bias(const std::string& module, int size,
                                          bool expected) override {
    const std::string name = module + ".bias";
    if (expected && IsQuantized(module)) return format_->ReadBias(tensors_, module, size);
    if (expected) return tensors_.TakeFloats(name, {size});
    if (tensors_.Find(name) != nullptr) {
      // Early GPTQ writers gave every linear a bias of zeros.
      ASSIGN_OR_RETURN(const std::vector<float> bias, tensors_.TakeFloats(name, {size}));
      if (std::count(bias.begin(), bias.end(), 0.0f) != size) {
        return InvalidArgument("tensor %s is not zero, but the config calls for no bias", name);
      }
    }
    return std::vector<float>();
  }

  absl::StatusOr<std::shared_ptr<const Weights>> Matrix(std::span<const Module> whole,
                                                        Use use) override {
    std::vector<Module> parts(whole.begin(), whole.end());
    for (Module& part : parts) {
      part.rank = rank_;
      if (windows_) part.windows = windows_(part);
    }
    std::shared_ptr<Weights> weights = recycler_.Next(parts, use);
    for (const Module& part : parts) {
      if (Has(part.name) && Has(parts[0].name) &&
          IsQuantized(part.name) != IsQuantized(parts[0].name)) {
        return InvalidArgument("%s and %s run as one product, but only one of them is quantized",
                               parts[0].name, part.name);
      }
    }
    const bool quantized = std::any_of(parts.begin(), parts.end(),
                                       [&](const Module& part) { return IsQuantized(part.name); });
    RETURN_IF_ERROR(
        quantized ? ReadQuantized(parts, *weights)
                  : ReadFloat(parts, use == Use::kLayer ? target_ : TargetKind::kBf16, *weights));
    tensors_.ReleaseTaken();
    return weights;
  }

  absl::StatusOr<std::optional<KvScales>> StoredKvScales(const std::string& attention,
                                                         int kv_heads) override {
    for (const auto& [key_name, value_name] : kKvScaleNames) {
      if (tensors_.Find(attention + key_name) == nullptr) continue;
      KvScales scales;
      ASSIGN_OR_RETURN(scales.keys, TakeKvScales(attention + key_name, kv_heads));
      ASSIGN_OR_RETURN(scales.values, TakeKvScales(attention + value_name, kv_heads));
      return scales;
    }
    return std::nullopt;
  }

  absl::Status Finish(Digest& fingerprint) override {
    std::vector<std::string> unused = tensors_.Untaken();
    std::erase_if(unused, IsUnneeded);
    if (!unused.empty()) {
      return InvalidArgument("the config leaves %d of the tensors unused: %s", unused.size(),
                             SomeNames(unused));
    }
    fingerprint.Add(tensors_.digest().Hex());
    return absl::OkStatus();
  }

  std::string format() const override { return format_ ? format_->name() : "float"; }

  bool ReordersInputs(const std::string& module) const override {
    for (const char* suffix : {".g_idx", ".weight_g_idx"}) {
      const Tensor* groups = tensors_.Find(module + suffix);
      if (groups == nullptr || groups->type != DType::kI32) continue;
      for (int64_t i = 1; i < groups->size(); ++i) {
        if (groups->Load<int32_t>(i) < groups->Load<int32_t>(i - 1)) return true;
      }
    }
    return false;
  }

  void ReadOnlyWindows(int rank, const std::vector<int>& checked, const Windows& windows) override {
    rank_ = rank;
    windows_ = windows;
    for (const int other : checked) tensors_.AlsoHashPartOf(other);
  }

  std::map<int, PartDigest> Parts() const override { return tensors_.parts(); }
  std::string Identity() const override { return tensors_.identity(); }

 private:
  bool IsQuantized(const std::string& module) const {
    return format_ && format_->Holds(tensors_, module);
  }

  absl::StatusOr<std::vector<float>> TakeKvScales(const std::string& name, int kv_heads) {
    ASSIGN_OR_RETURN(std::vector<float> scales, tensors_.TakeOneOrEach(name, kv_heads));
    if (*std::min_element(scales.begin(), scales.end()) <= 0) {
      return InvalidArgument("tensor %s holds a scale that is not positive", name);
    }
    return scales;
  }

  absl::Status ReadFloat(std::span<Module> parts, TargetKind target, Weights& weights) {
    std::vector<const Tensor*> tensors;
    for (Module& part : parts) {
      WidenToWholeGroups(target, part);
      Shape shape = {part.outputs, part.inputs};
      if (part.transposed) std::swap(shape[0], shape[1]);
      ASSIGN_OR_RETURN(tensors.emplace_back(),
                       tensors_.TakeMatrix(
                           part.name + ".weight", std::nullopt, shape, part,
                           part.transposed ? TensorSet::Rows::kInputs : TensorSet::Rows::kOutputs));
    }
    PrepareTarget(target, weights);
    int first_output = 0;
    for (size_t i = 0; i < parts.size(); ++i) {
      RETURN_IF_ERROR(Convert(*tensors[i], parts[i], first_output, weights));
      first_output += parts[i].outputs;
    }
    return absl::OkStatus();
  }

  absl::Status ReadQuantized(std::span<const Module> parts, Weights& weights) {
    if (parts.size() == 1) return format_->Read(tensors_, parts[0], weights);
    std::vector<Weights>& read = parts_[parts.size()];
    read.resize(parts.size());
    for (size_t i = 0; i < parts.size(); ++i) {
      read[i].outputs = parts[i].outputs;
      read[i].inputs = parts[i].inputs;
      RETURN_IF_ERROR(format_->Read(tensors_, parts[i], read[i]));
    }
    return WithContext(Stack(read, weights),
                       parts.front().name + " to " + parts.back().name + " run as one product");
  }

  TensorSet tensors_;
  const std::unique_ptr<WeightFormat> format_;
  const TargetKind target_;
  WeightRecycler recycler_;
  int rank_ = 0;
  Windows windows_;
  std::map<size_t, std::vector<Weights>> parts_;  // By their number; kept for their memory.
};

}  // namespace

std::unique_ptr<WeightSource> MakeCheckpointSource(TensorSet tensors,
                                                   std::unique_ptr<WeightFormat> format,
                                                   TargetKind target) {
  return std::make_unique<CheckpointSource>(std::move(tensors), std::move(format), target);
}

}  // namespace parley
