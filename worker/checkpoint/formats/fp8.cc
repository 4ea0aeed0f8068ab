#include "common/status.h"
#include "worker/checkpoint/formats/readers.h"
#include "worker/checkpoint/formats/scaled_bytes.h"

namespace parley {
namespace {

struct Dialect {
  std::string name;
  bool static_inputs = false;
  float input_limit = std::numeric_limits<float>::infinity();
  std::optional<BlockShape> block;
};

// Three formats that store the same tensors, and differ in how the config describes them.
class Fp8Format final : public WeightFormat {
 public:
  explicit Fp8Format(Dialect dialect) : dialect_(std::move(dialect)) {}

  std::string name() const override { return dialect_.name; }

  bool Holds(const TensorSet& tensors, const std::string& module) const override {
    return HasWeightOfType(tensors, module, DType::kFp8);
  }

  absl::Status Read(TensorSet& tensors, const Module& module, Weights& weights) const override {
    if (dialect_.block) {
      // Blocks run with 16-bit activations, which need no scale.
      if (dialect_.static_inputs)
        RETURN_IF_ERROR(TakeScale(tensors, module.name + ".input_scale").status());
      // Despite their name, these scales multiply.
      return ReadByteBlocks(tensors, module, DType::kFp8, module.name + ".weight_scale_inv",
                            *dialect_.block, weights);
    }
    ASSIGN_OR_RETURN(Fp8Weights * fp8, ReadFp8(tensors, module, dialect_.static_inputs, weights));
    fp8->input_limit = dialect_.input_limit;
    return absl::OkStatus();
  }

 private:
  const Dialect dialect_;
};

}  // namespace

std::unique_ptr<WeightFormat> OpenFp8(const Settings& settings) {
  const std::string scheme = settings["activation_scheme"].Text("dynamic");
  if (scheme != "dynamic" && scheme != "static") {
    settings["activation_scheme"].Refuse("it must be dynamic or static");
  }
  return std::make_unique<Fp8Format>(
      Dialect{.name = "fp8",
              .static_inputs = scheme == "static",
              .block = ReadBlockShape(settings["weight_block_size"])});
}

std::unique_ptr<WeightFormat> OpenModelOpt(const Settings& settings) {
  const std::string algorithm = settings["quant_algo"].Text();
  if (algorithm != "FP8" && algorithm != "FP8_PER_CHANNEL_PER_TOKEN") {
    settings["quant_algo"].Refuse("only FP8 and FP8_PER_CHANNEL_PER_TOKEN are supported");
  }
  return std::make_unique<Fp8Format>(Dialect{"modelopt", algorithm == "FP8"});
}

std::unique_ptr<WeightFormat> OpenFbgemmFp8(const Settings& settings) {
  const auto limit = static_cast<float>(settings["activation_scale_ub"].Number(1e-3, 1e30, 1200));
  return std::make_unique<Fp8Format>(Dialect{.name = "fbgemm_fp8", .input_limit = limit});
}

}  // namespace parley
