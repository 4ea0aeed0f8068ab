#include <algorithm>

#include "absl/strings/ascii.h"
#include "common/status.h"
#include "worker/checkpoint/formats/packed_groups.h"
#include "worker/checkpoint/formats/readers.h"
#include "worker/checkpoint/formats/scaled_bytes.h"

namespace parley {
namespace {

// One entry of config_groups.
struct Scheme {
  bool integer = false;
  int bits = 0;
  int group_size = 0;  // -1 for whole rows.
  bool symmetric = true;
  bool act_order = false;
  bool quantizes_inputs = false;
  bool static_inputs = false;
  bool symmetric_inputs = true;
  std::optional<BlockShape> block;
  // Where inputs have a scale for each group: its size, and how the modules' names end.
  int input_group_size = 0;
  std::string name_end;
};

void RequireOneOf(const Settings& value, std::string_view fallback,
                  std::initializer_list<std::string_view> allowed) {
  if (std::find(allowed.begin(), allowed.end(), value.Text(fallback)) == allowed.end()) {
    value.Refuse("that is not supported");
  }
}

// One group that spans a module's inputs is a scale for each token. Which modules are meant must be
// plain, so that Read can refuse any that are wider.
void ReadInputGroups(const Settings& group, Scheme& scheme) {
  scheme.input_group_size =
      static_cast<int>(group["input_activations"]["group_size"].Integer(1, INT32_MAX));
  const std::vector<Settings> targets = group["targets"].List();
  const std::string target = targets.size() == 1 ? targets[0].Text() : "";
  constexpr std::string_view kStart = "re:.*";
  if (target.starts_with(kStart) && target.ends_with('$')) {
    scheme.name_end = target.substr(kStart.size(), target.size() - kStart.size() - 1);
  }
  if (scheme.name_end.empty() || !std::ranges::all_of(scheme.name_end, absl::ascii_isalnum)) {
    group["input_activations"]["strategy"].Refuse("that is not supported");
  }
}

Scheme ReadScheme(const Settings& group) {
  const Settings weights = group["weights"];
  const Settings inputs = group["input_activations"];
  const std::string type = weights["type"].Text("int");
  Scheme scheme{.integer = type == "int",
                .bits = static_cast<int>(weights["num_bits"].Integer(4, 8)),
                .group_size = static_cast<int>(weights["group_size"].Integer(-1, INT32_MAX, -1)),
                .symmetric = weights["symmetric"].Flag(true),
                .act_order = weights["actorder"].Equals("group"),
                .quantizes_inputs = inputs.present(),
                .static_inputs = inputs.present() && !inputs["dynamic"].Flag(false),
                .symmetric_inputs = inputs["symmetric"].Flag(true),
                .block = ReadBlockShape(weights["block_structure"])};
  RequireOneOf(weights["type"], "int", {"int", "float"});
  if (scheme.bits != 8 && (scheme.bits != 4 || !scheme.integer || scheme.quantizes_inputs)) {
    weights["num_bits"].Refuse("it must be 8, or 4 for integer weights with float activations");
  }
  if (group["output_activations"].present()) {
    group["output_activations"].Refuse("that is not supported");
  }
  // Blocks of weights run with 16-bit activations, which need none of the activations' scales.
  if (scheme.block) scheme.quantizes_inputs = false;
  if (!scheme.symmetric && (scheme.quantizes_inputs || !scheme.integer)) {
    weights["symmetric"].Refuse("only integer weights with float activations may be asymmetric");
  }
  if (!scheme.quantizes_inputs) {
    RequireOneOf(weights["strategy"], "group", {"tensor", "channel", "group", "block"});
    return scheme;
  }
  RequireOneOf(weights["strategy"], "tensor", {"tensor", "channel"});
  if (!scheme.static_inputs && inputs["strategy"].Equals("group")) {
    ReadInputGroups(group, scheme);
  } else {
    RequireOneOf(inputs["strategy"], "tensor",
                 {"tensor", scheme.static_inputs ? "tensor" : "token"});
  }
  RequireOneOf(inputs["type"], "int", {type});
  inputs["num_bits"].Integer(8, 8);
  if (!scheme.symmetric_inputs && !(scheme.integer && scheme.static_inputs)) {
    inputs["symmetric"].Refuse("only integer activations with static scales may be asymmetric");
  }
  return scheme;
}

// Older versions store the zero points of symmetric schemes too.
absl::Status TakeNullZeroPoints(TensorSet& tensors, const std::string& name) {
  if (tensors.Find(name) == nullptr) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Tensor* zeros, tensors.Take(name));
  if (std::count(zeros->bytes.begin(), zeros->bytes.end(), std::byte{0}) != zeros->bytes.size()) {
    return InvalidArgument("tensor %s is not zero, but the config says symmetric", name);
  }
  return absl::OkStatus();
}

// Codes and packed zero points are stored with half of the range added.
absl::Status TakeZeros(TensorSet& tensors, const Module& module, int64_t groups,
                       PackedGroups& packed) {
  const std::string name = module.name + ".weight_zero_point";
  const int half = 1 << (packed.bits - 1);
  const Tensor* found = tensors.Find(name);
  if (found != nullptr && found->type == DType::kI8) {
    ASSIGN_OR_RETURN(const Tensor* zeros, tensors.Take(name, DType::kI8, {module.outputs, groups}));
    for (int64_t i = 0; i < zeros->size(); ++i) packed.zeros[i] = zeros->Load<int8_t>(i) + half;
    return absl::OkStatus();
  }
  const int per_word = 32 / packed.bits;
  ASSIGN_OR_RETURN(const Tensor* zeros,
                   tensors.Take(name, DType::kI32, {CeilDiv(module.outputs, per_word), groups}));
  for (int64_t n = 0; n < module.outputs; ++n) {
    for (int64_t group = 0; group < groups; ++group) {
      const auto word = zeros->Load<uint32_t>(n / per_word * groups + group);
      packed.zeros[n * groups + group] = Unpack({&word, 1}, packed.bits, n % per_word);
    }
  }
  return absl::OkStatus();
}

absl::Status ReadPacked(TensorSet& tensors, const Module& module, const Scheme& scheme,
                        Weights& weights) {
  ASSIGN_OR_RETURN(const Tensor* codes,
                   tensors.TakeMatrix(module.name + ".weight_packed", DType::kI32,
                                      {module.outputs, module.inputs * scheme.bits / 32}, module,
                                      TensorSet::Rows::kOutputs));
  // It only repeats what the packed shape has just shown.
  if (const Tensor* shape = tensors.Find(module.name + ".weight_shape")) {
    RETURN_IF_ERROR(tensors.Take(shape->name, shape->type, {2}).status());
  }
  const int groups = scheme.group_size > 0 ? CeilDiv(module.inputs, scheme.group_size) : 1;
  PackedGroups packed{.bits = scheme.bits};
  RETURN_IF_ERROR(packed.SetGroupSize(module, scheme.group_size, groups));
  ASSIGN_OR_RETURN(packed.scales,
                   tensors.TakeFloats(module.name + ".weight_scale", {module.outputs, groups}));
  packed.zeros.assign(packed.scales.size(), 1 << (scheme.bits - 1));
  if (!scheme.symmetric) RETURN_IF_ERROR(TakeZeros(tensors, module, groups, packed));
  if (scheme.act_order) RETURN_IF_ERROR(tensors.Take(module.name + ".weight_g_idx").status());
  RETURN_IF_ERROR(packed.TakeGroupIndex(tensors, module.name + ".weight_g_idx", module));
  return StoreRows(module, packed, *codes, weights);
}

absl::Status ReadUnpacked(TensorSet& tensors, const Module& module, const Scheme& scheme,
                          Weights& weights) {
  if (scheme.static_inputs) {
    RETURN_IF_ERROR(TakeScale(tensors, module.name + ".input_scale").status());
    RETURN_IF_ERROR(TakeNullZeroPoints(tensors, module.name + ".input_zero_point"));
  }
  const std::string scales = module.name + ".weight_scale";
  const BlockShape rows{tensors.SizeOf(scales) == 1 ? module.outputs : 1,
                        scheme.group_size > 0 ? scheme.group_size : module.inputs};
  return ReadByteBlocks(tensors, module, scheme.integer ? DType::kI8 : DType::kFp8, scales,
                        scheme.block.value_or(rows), weights);
}

absl::Status ReadW8A8(TensorSet& tensors, const Module& module, const Scheme& scheme,
                      Weights& weights) {
  const std::string zero_name = module.name + ".input_zero_point";
  if (scheme.symmetric_inputs) RETURN_IF_ERROR(TakeNullZeroPoints(tensors, zero_name));
  if (!scheme.integer) return ReadFp8(tensors, module, scheme.static_inputs, weights).status();
  ASSIGN_OR_RETURN(Int8Weights * int8, ReadInt8(tensors, module, scheme.static_inputs, weights));
  if (scheme.symmetric_inputs) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Tensor* zero, tensors.Take(zero_name, DType::kI8, {1}));
  int8->input_zero = zero->Load<int8_t>(0);  // NOLINT(bugprone-signed-char-misuse): a number.
  return absl::OkStatus();
}

class CompressedTensors final : public WeightFormat {
 public:
  explicit CompressedTensors(const Settings& settings) {
    RequireOneOf(settings["format"], "dense",
                 {"pack-quantized", "int-quantized", "float-quantized", "naive-quantized",
                  "mixed-precision"});
    RequireOneOf(settings["sparsity_config"]["format"], "dense", {"dense"});
    if (!settings["transform_config"].Keys().empty()) {
      settings["transform_config"].Refuse("transforms are not supported");
    }
    for (const std::string& name : settings["config_groups"].Keys()) {
      schemes_.push_back(ReadScheme(settings["config_groups"][name]));
    }
    if (schemes_.empty()) settings["config_groups"].Refuse("it must describe the weights");
  }

  std::string name() const override { return "compressed-tensors"; }

  bool Holds(const TensorSet& tensors, const std::string& module) const override {
    return tensors.Find(module + ".weight_packed") != nullptr ||
           HasWeightOfType(tensors, module, DType::kFp8) ||
           HasWeightOfType(tensors, module, DType::kI8);
  }

  // Takes the first scheme that fits the module's tensors. Two that fit give the same weights.
  absl::Status Read(TensorSet& tensors, const Module& module, Weights& weights) const override {
    for (const Scheme& scheme : schemes_) {
      if (scheme.input_group_size == 0 || !module.name.ends_with(scheme.name_end)) continue;
      if (scheme.input_group_size == module.inputs) continue;
      return InvalidArgument(
          "%s has a scale for each %d of its %d inputs; only one for each token is supported",
          module.name, scheme.input_group_size, module.inputs);
    }
    const auto fits = [&](const Scheme& scheme) { return Fits(tensors, module, scheme); };
    const auto found = std::find_if(schemes_.begin(), schemes_.end(), fits);
    // With no fit, reading by the first scheme names the tensor that is wrong.
    const Scheme& scheme = found != schemes_.end() ? *found : schemes_.front();
    if (scheme.symmetric) {
      RETURN_IF_ERROR(TakeNullZeroPoints(tensors, module.name + ".weight_zero_point"));
    }
    if (scheme.quantizes_inputs) return ReadW8A8(tensors, module, scheme, weights);
    const bool packed =
        scheme.integer && (tensors.Find(module.name + ".weight") == nullptr || !scheme.symmetric);
    return (packed ? ReadPacked : ReadUnpacked)(tensors, module, scheme, weights);
  }

 private:
  static bool Fits(const TensorSet& tensors, const Module& module, const Scheme& scheme) {
    const auto size = [&](const char* suffix) { return tensors.SizeOf(module.name + suffix); };
    if (scheme.quantizes_inputs || !scheme.integer) {
      return HasWeightOfType(tensors, module.name, scheme.integer ? DType::kI8 : DType::kFp8) &&
             scheme.static_inputs == (size(".input_scale") > 0);
    }
    const int64_t groups = scheme.group_size > 0 ? CeilDiv(module.inputs, scheme.group_size) : 1;
    return size(".weight_packed") * 32 == int64_t{module.outputs} * module.inputs * scheme.bits &&
           size(".weight_scale") == module.outputs * groups &&
           scheme.symmetric == (size(".weight_zero_point") == 0) &&
           scheme.act_order == (size(".weight_g_idx") > 0);
  }

  std::vector<Scheme> schemes_;
};

}  // namespace

std::unique_ptr<WeightFormat> OpenCompressedTensors(const Settings& settings) {
  return std::make_unique<CompressedTensors>(settings);
}

}  // namespace parley
