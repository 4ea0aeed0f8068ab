#include "worker/model/loader.h"

#include <algorithm>
#include <map>

#include "common/status.h"
#include "worker/checkpoint/mapped_file.h"
#include "worker/model/adapters/adapter_set.h"
#include "worker/model/baselines.h"
#include "worker/model/kernel_check.h"
#include "worker/model/kv_scales.h"
#include "worker/model/late_adapter.h"
#include "worker/model/layerwise_run.h"
#include "worker/model/layout_check.h"
#include "worker/model/open_decoder.h"

namespace parley {
namespace {

using Mode = QuantizationInfo::Mode;

// In the order of QuantizationRequest, and of Mode.
constexpr std::string_view kRequestNames[] = {"auto", "none", "int4", "llm-int8", "fp8"};
constexpr const char* kModeNames[] = {"bf16", "int4", "int8", "llm-int8",
                                      "w8a8", "fp8",  "nf4",  "fp4"};

Mode ModeOf(const GroupedWeights& grouped) {
  using enum GroupedWeights::Code;
  if (grouped.code == kTable4) return grouped.table[0] < 0 ? Mode::kNf4 : Mode::kFp4;
  if (grouped.code == kFp8) return Mode::kFp8;
  return grouped.code == kUint8 ? Mode::kInt8 : Mode::kInt4;
}

QuantizationInfo KindOf(const Weights& weights) {
  if (const auto* grouped = std::get_if<GroupedWeights>(&weights.data)) {
    return {.mode = ModeOf(*grouped),
            .bits = grouped->code_bits(),
            .group_size = grouped->group_size >= weights.inputs && grouped->code_bits() == 8
                              ? 0
                              : std::min(grouped->group_size, weights.inputs)};
  }
  const auto w8a8 = [](Mode mode, const char* type, std::optional<float> input_scale) {
    return QuantizationInfo{.mode = mode,
                            .bits = 8,
                            .activation_type = type,
                            .static_activation_scales = input_scale.has_value()};
  };
  if (const auto* fp8 = std::get_if<Fp8Weights>(&weights.data)) {
    return w8a8(Mode::kFp8, "fp8", fp8->input_scale);
  }
  if (const auto* int8 = std::get_if<Int8Weights>(&weights.data)) {
    return w8a8(Mode::kW8A8, "int8", int8->input_scale);
  }
  return {};
}

// Counts the weights that go to the back end.
class Census {
 public:
  void Count(std::span<const Op> ops, bool in_layer) {
    for (const Op& op : ops) {
      if (const auto* embed = std::get_if<EmbedOp>(&op)) {
        if (!embed->position_offset) table_ = embed->table;
        parameters_ += Size(*embed->table);
      }
      if (const auto* experts = std::get_if<ExpertsOp>(&op)) parameters_ += Size(*experts->router);
      for (const Weights* weights : ProductWeights(op)) {
        if (weights == table_.lock().get()) continue;
        parameters_ += Size(*weights);
        if (in_layer) CountKind(*weights);
      }
    }
  }

  int64_t parameters() const { return parameters_; }
  const QuantizationInfo& commonest() const { return commonest_; }

 private:
  static int64_t Size(const Weights& weights) { return int64_t{weights.outputs} * weights.inputs; }

  void CountKind(const Weights& weights) {
    const QuantizationInfo kind = KindOf(weights);
    const int64_t count = by_kind_[kind.Describe()] += Size(weights);
    // However few they are, quantized weights are never reported as none.
    if (kind.mode != Mode::kNone && count > most_) {
      most_ = count;
      commonest_ = kind;
    }
  }

  std::weak_ptr<const Weights> table_;
  int64_t parameters_ = 0;
  std::map<std::string, int64_t> by_kind_;
  int64_t most_ = 0;
  QuantizationInfo commonest_;
};

// Ids outside the vocabulary, such as the -1 of old configs, can never be drawn.
std::vector<int32_t> ReadTokens(const Settings& ids, int vocab_size) {
  std::vector<int32_t> tokens;
  for (const Settings& id : ids.List()) {
    const auto token = static_cast<int32_t>(id.Integer(INT32_MIN, INT32_MAX));
    if (token >= 0 && token < vocab_size) tokens.push_back(token);
  }
  return tokens;
}

absl::Status ReadGenerationDefaults(LoadedModel& model) {
  ASSIGN_OR_RETURN(const Settings config, Settings::ReadIfPresent(model.folder / "config.json"));
  ASSIGN_OR_RETURN(const Settings own,
                   Settings::ReadIfPresent(model.folder / "generation_config.json"));
  const auto tokens = [&](const char* key) {
    return ReadTokens(own[key].Or(config[key]).Or(config["text_config"][key]), model.vocab_size);
  };
  model.end_tokens = tokens("eos_token_id");
  if (const std::vector<int32_t> ids = tokens("bos_token_id"); !ids.empty()) {
    model.begin_token = ids[0];
  }
  const auto number = [&](const char* key, double least, double most, double fallback) {
    return static_cast<float>(own[key].Number(least, most, fallback));
  };
  SamplingParams& sampling = model.default_sampling;
  if (own["do_sample"].Flag(false)) sampling.temperature = number("temperature", 0, 100, 1);
  sampling.top_p = number("top_p", 1e-9, 1, 1);
  sampling.min_p = number("min_p", 0, 1, 0);
  sampling.top_k = std::max(0, static_cast<int32_t>(own["top_k"].Integer(-1, INT32_MAX, 0)));
  sampling.repetition_penalty = number("repetition_penalty", 0.01, 100, 1);
  RETURN_IF_ERROR(config.status());
  return own.status();
}

absl::StatusOr<std::string> FingerprintButMatrices(const LoadedModel& model, Digest digest) {
  const auto config = MappedFile::Open(model.folder / "config.json");
  if (!absl::IsNotFound(config.status())) {  // lit-llama has none.
    RETURN_IF_ERROR(config.status());
    digest.Add((*config)->bytes());
  }
  digest.Add(model.quantization.Describe());
  if (model.extended_context > 0) digest.Add("short RoPE factors");
  return digest.Hex();
}

absl::Status Load(LoadedModel& model, Backend& backend, const RankReading& reading) {
  ASSIGN_OR_RETURN(Decoder decoder, OpenDecoder(model.folder, model.options));
  const ModelConfig& config = decoder.config();
  model.family = config.family;
  model.vocab_size = config.vocab_size;
  model.max_context = config.max_context;
  model.extended_context = config.extended_context;
  RETURN_IF_ERROR(ReadGenerationDefaults(model));
  if (!model.options.adapters.empty()) RETURN_IF_ERROR(CheckAdaptable(decoder.source().format()));
  ASSIGN_OR_RETURN(AdapterSet adapters, AdapterSet::Open(model.options.adapters, config));
  if (model.options.fp8_kv) {
    ASSIGN_OR_RETURN(model.kv_scales, ChooseKvScales(model, decoder, reading));
    decoder.UseFp8Kv(model.kv_scales);
  }

  if (reading) RETURN_IF_ERROR(reading(config, adapters, decoder.source()));
  Census census;
  const auto append = [&](auto&& ops, bool in_layer) {
    RETURN_IF_ERROR(ops.status());
    RETURN_IF_ERROR(adapters.Attach(*ops));
    census.Count(*ops, in_layer);
    model.outline.push_back(Outline(*ops));
    return AppendAll(*ops, backend);
  };
  const DecoderBuffers buffers = decoder.AddBuffers(backend);
  const DecoderBuffers first_buffers = decoder.AddFirstLayerBuffers(backend, buffers);
  model.first_attention = first_buffers.attention;
  model.first_activation = decoder.FirstMlpBuffer(first_buffers);
  absl::StatusOr<std::vector<Op>> input_ops = decoder.InputOps(buffers);
  RETURN_IF_ERROR(append(input_ops, false));
  model.probe_input = CutToTokens(*std::move(input_ops), ProbeTokens(model.vocab_size));
  if (const auto& passage = model.options.checked_passage) {
    model.baselines = std::make_shared<Baselines>(model, *passage);
  }
  const bool converted = !model.options.random_weights && decoder.source().format() != "float";
  for (int layer = 0; layer < std::ssize(config.layers); ++layer) {
    absl::StatusOr<std::vector<Op>> ops =
        decoder.LayerOps(layer, layer == 0 ? first_buffers : buffers);
    RETURN_IF_ERROR(append(ops, true));
    if (!converted || !model.scrambled_layout.empty()) continue;
    if (const std::string found = FindScrambledLayout(*ops); !found.empty()) {
      model.scrambled_layout = absl::StrFormat("in layer %d, %s", layer, found);
    }
  }
  RETURN_IF_ERROR(append(decoder.OutputOps(buffers), false));
  ASSIGN_OR_RETURN(model.adapters, adapters.Finish());

  model.parameters = census.parameters();
  QuantizationInfo& kind = model.quantization = census.commonest();
  kind.format = decoder.source().format();
  kind.at_load = kind.format == "float" && kind.mode != Mode::kNone;
  if (model.options.quantization == QuantizationRequest::kLlmInt8 ||
      (kind.format == "bitsandbytes" && kind.bits == 8)) {
    kind.mode = Mode::kLlmInt8;
  }
  if (!model.kv_scales.empty()) kind.kv_type = "fp8";
  Digest weights;
  RETURN_IF_ERROR(decoder.source().Finish(weights));
  ASSIGN_OR_RETURN(model.fingerprint_but_matrices, FingerprintButMatrices(model, weights));
  model.matrices = decoder.source().Parts();
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<QuantizationRequest> ParseQuantizationRequest(std::string_view name) {
  for (size_t i = 0; i < std::size(kRequestNames); ++i) {
    if (kRequestNames[i] == name) return static_cast<QuantizationRequest>(i);
  }
  return InvalidArgument("the quantization is \"%s\"; it must be auto, none, int4, llm-int8 or fp8",
                         name);
}

std::string QuantizationInfo::Describe() const {
  std::string text = kModeNames[static_cast<int>(mode)];
  if (group_size > 0) absl::StrAppendFormat(&text, ", groups of %d", group_size);
  if (activation_type != "bf16") {
    absl::StrAppendFormat(&text, ", %s activations with %s scales", activation_type,
                          static_activation_scales ? "static" : "per-token");
  }
  if (kv_type != "bf16") absl::StrAppendFormat(&text, ", %s KV", kv_type);
  if (at_load) return text + ", quantized while loading";
  if (format == "random") return text + ", random weights";
  return format == "float" ? text : text + ", from " + format;
}

std::string LoadedModel::Fingerprint() const {
  absl::uint128 sum = 0;
  for (const auto& [rank, part] : matrices) sum += part.owned;
  Digest digest;
  digest.Add(absl::StrFormat("%s %x", fingerprint_but_matrices, sum));
  return digest.Hex();
}

absl::StatusOr<LoadedModel> LoadModel(const std::filesystem::path& folder,
                                      const LoadOptions& options, Backend& backend,
                                      const RankReading& reading) {
  LoadedModel model{.folder = folder, .options = options};
  RETURN_IF_ERROR(WithContext(Load(model, backend, reading), "cannot load " + folder.string()));
  return model;
}

}  // namespace parley
