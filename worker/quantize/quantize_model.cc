#include "worker/quantize/quantize_model.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "common/text_file.h"
#include "worker/checkpoint/tensor_set.h"
#include "worker/model/open_decoder.h"
#include "worker/model/round_to_nearest.h"
#include "worker/quantize/gpt2_as_opt.h"
#include "worker/quantize/progress.h"
#include "worker/quantize/shard_writer.h"
#include "worker/quantize/stored_form.h"

namespace parley {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

// The starts of the names of files that go with the model, whatever its weights.
constexpr std::string_view kSideFiles[] = {"added_tokens.json",
                                           "additional_chat_templates/",
                                           "chat_template.",
                                           "generation_config.json",
                                           "merges.txt",
                                           "preprocessor_config.json",
                                           "processor_config.json",
                                           "special_tokens_map.json",
                                           "tokenizer.",
                                           "tokenizer_config.json",
                                           "vocab.json",
                                           "LICENSE",
                                           "NOTICE"};

bool BecomesOpt(const ModelConfig& config, const Recipe& recipe) {
  return config.names->transposed && recipe.method != Method::kLlmInt8 && Gpt2FitsOpt(config);
}

std::vector<Module> FlattenedModules(const ModelConfig& config, const Recipe& recipe) {
  if (config.family != "opt" && !BecomesOpt(config, recipe)) return {};
  return {{"fc1", config.mlp_size, config.hidden_size},
          {"fc2", config.hidden_size, config.mlp_size}};
}

absl::StatusOr<Json> ReadConfig(const fs::path& folder, const ModelConfig& config,
                                const Recipe& recipe) {
  ASSIGN_OR_RETURN(const std::string text, ReadTextFile(folder / "config.json"));
  Json json = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!json.is_object()) return InvalidArgument("config.json is not strict JSON");
  if (BecomesOpt(config, recipe)) return Gpt2ConfigAsOpt(json, config);
  return json;
}

absl::Status CopySideFiles(const fs::path& folder, const OutputFolder& out) {
  for (const char* place : {"", "additional_chat_templates"}) {
    std::error_code error;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder / place, error)) {
      const std::string name = fs::path(place) / entry.path().filename();
      const auto matches = [&](std::string_view start) { return name.starts_with(start); };
      if (!entry.is_regular_file(error) || std::ranges::none_of(kSideFiles, matches)) continue;
      ASSIGN_OR_RETURN(const std::string content, ReadWholeFile(entry.path()));
      RETURN_IF_ERROR(out.Write(name, content));
    }
  }
  return absl::OkStatus();
}

// Collects the new checkpoint's tensors: first those that were made, then the rest of the old one.
class TensorCollector {
 public:
  TensorCollector(const OutputFolder& out, const ModelConfig& config, const Recipe& recipe)
      : writer_(out), config_(config), recipe_(recipe) {}

  absl::Status AddLayer(QuantizedLayer layer) {
    for (Product& product : layer.products) {
      for (const Module& part : product.parts) replaced_.insert(part.name + ".weight");
      if (BecomesOpt(config_, recipe_)) product.parts = Gpt2ModuleAsOpt(product.parts[0]);
    }
    for (Tensor& tensor : StoredTensors(layer, recipe_)) {
      replaced_.insert(tensor.name);
      RETURN_IF_ERROR(Add(std::move(tensor)));
    }
    return absl::OkStatus();
  }

  // Returns the modules that kept a float matrix.
  absl::StatusOr<std::vector<std::string>> Finish(const TensorSet& original) {
    std::set<std::string> float_modules = {"lm_head"};
    for (const std::string& name : original.Untaken()) {
      const bool is_mask = name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias");
      if (is_mask || replaced_.contains(name)) continue;
      const Tensor& tensor = *original.Find(name);
      RETURN_IF_ERROR(Add(tensor));
      if (tensor.shape.size() != 2 || !name.ends_with(".weight") || IsTable(name)) continue;
      float_modules.insert(name.substr(0, name.rfind('.')));
    }
    RETURN_IF_ERROR(writer_.Finish());
    return std::vector<std::string>(float_modules.begin(), float_modules.end());
  }

 private:
  bool IsTable(const std::string& name) const {
    const auto is = [&](std::string_view table) {
      return !table.empty() && name.ends_with(std::string(table) + ".weight");
    };
    return is(config_.names->tokens) || is(config_.names->positions);
  }

  absl::Status Add(Tensor tensor) {
    if (!BecomesOpt(config_, recipe_)) return writer_.Add(std::move(tensor));
    for (Tensor& part : Gpt2TensorAsOpt(std::move(tensor))) {
      RETURN_IF_ERROR(writer_.Add(std::move(part)));
    }
    return absl::OkStatus();
  }

  ShardWriter writer_;
  const ModelConfig& config_;
  const Recipe& recipe_;
  std::set<std::string> replaced_;
};

}  // namespace

int DefaultGroupSize(const ModelConfig& config) {
  const int widths[] = {config.hidden_size, config.heads.query_heads * config.heads.head_dim,
                        config.mlp_size, config.experts.mlp_size};
  int size = 128;
  for (const int width : widths) size = std::min(size, Int4GroupSize(width));
  return size;
}

absl::Status CheckQuantizable(Decoder& decoder, const Recipe& recipe) {
  if (const std::string format = decoder.source().format(); format != "float") {
    return InvalidArgument("it is already quantized (%s); start from the float model", format);
  }
  if (decoder.config().experts.count > 0 && recipe.gptq.act_order == ActOrder::kGroups) {
    return InvalidArgument("a mixture of experts cannot be served with --act-order groups");
  }
  if (decoder.config().names->transposed && recipe.quantizes_inputs() &&
      !Gpt2FitsOpt(decoder.config())) {
    return InvalidArgument(
        "this method writes GPT-2 under OPT's names, which cannot express its layer_norm_epsilon, "
        "scale_attn_weights or scale_attn_by_inverse_layer_idx; use gptq or llm-int8");
  }
  return absl::OkStatus();
}

absl::Status QuantizeModel(const fs::path& folder, const Recipe& recipe, const Samples& calibration,
                           const Workshop& workshop, const OutputFolder& out) {
  ASSIGN_OR_RETURN(Decoder decoder, OpenDecoder(folder, {}));
  ASSIGN_OR_RETURN(const TensorSet original, TensorSet::Open(folder));
  const ModelConfig& config = decoder.config();
  ASSIGN_OR_RETURN(Json json, ReadConfig(folder, config, recipe));
  RETURN_IF_ERROR(CopySideFiles(folder, out));

  const auto layers = static_cast<int>(config.layers.size());
  Progress progress("quantizing", "layer", layers);
  TensorCollector tensors(out, config, recipe);
  LayerQuantizer quantizer(decoder, recipe, workshop);
  RETURN_IF_ERROR(quantizer.Start(calibration));
  for (int layer = 0; layer < layers; ++layer) {
    ASSIGN_OR_RETURN(QuantizedLayer quantized, quantizer.Quantize(layer));
    RETURN_IF_ERROR(tensors.AddLayer(std::move(quantized)));
    progress.Reached(layer + 1);
  }
  ASSIGN_OR_RETURN(const std::vector<std::string> float_modules, tensors.Finish(original));
  json["quantization_config"] =
      StoredSettings(recipe, float_modules, FlattenedModules(config, recipe));
  return out.Write("config.json", json.dump(2) + "\n");
}

}  // namespace parley
