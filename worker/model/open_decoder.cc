#include "worker/model/open_decoder.h"

#include "common/status.h"
#include "worker/checkpoint/lit_llama.h"
#include "worker/model/checkpoint_source.h"
#include "worker/model/random_source.h"

namespace parley {
namespace {

TargetKind TargetOf(QuantizationRequest request) {
  if (request == QuantizationRequest::kLlmInt8) return TargetKind::kLlmInt8;
  if (request == QuantizationRequest::kInt4) return TargetKind::kInt4;
  return request == QuantizationRequest::kFp8 ? TargetKind::kFp8 : TargetKind::kBf16;
}

absl::StatusOr<std::unique_ptr<WeightSource>> OpenRandom(const Settings& json,
                                                         QuantizationRequest request) {
  const Settings declared = json["quantization_config"];
  const RandomKind kind = declared.present() && request == QuantizationRequest::kAuto
                              ? ReadRandomKind(declared)
                              : RandomKind{TargetOf(request)};
  RETURN_IF_ERROR(json.status());
  return MakeRandomSource(kind);
}

absl::StatusOr<TensorSet> OpenTensors(const std::filesystem::path& folder,
                                      const LoadOptions& options) {
  return TensorSet::Open(options.weights_file.empty() ? folder : options.weights_file);
}

absl::StatusOr<Settings> ReadConfig(const std::filesystem::path& folder,
                                    const LoadOptions& options) {
  absl::StatusOr<Settings> json = Settings::Read(folder / "config.json");
  if (!absl::IsNotFound(json.status())) return json;
  const absl::StatusOr<TensorSet> tensors = OpenTensors(folder, options);
  return tensors.ok() && tensors->from_lit_llama() ? InferLitLlamaConfig(*tensors) : json;
}

absl::StatusOr<std::unique_ptr<WeightSource>> OpenFiles(const std::filesystem::path& folder,
                                                        const Settings& json,
                                                        const LoadOptions& options,
                                                        ModelConfig& config) {
  ASSIGN_OR_RETURN(TensorSet tensors, OpenTensors(folder, options));
  config.adjacent_pairs = tensors.from_lit_llama();
  ASSIGN_OR_RETURN(std::unique_ptr<WeightFormat> format, DetectFormat(folder, json, tensors));
  if (format && options.quantization != QuantizationRequest::kAuto) {
    return InvalidArgument(
        "the checkpoint is already quantized (%s), and is served as it is: leave --quantization "
        "out",
        format->name());
  }
  return MakeCheckpointSource(std::move(tensors), std::move(format),
                              TargetOf(options.quantization));
}

}  // namespace

absl::StatusOr<Decoder> OpenDecoder(const std::filesystem::path& folder,
                                    const LoadOptions& options) {
  ASSIGN_OR_RETURN(const Settings json, ReadConfig(folder, options));
  ASSIGN_OR_RETURN(ModelConfig config, ReadModelConfig(json, options.max_context));
  ASSIGN_OR_RETURN(std::unique_ptr<WeightSource> source,
                   options.random_weights ? OpenRandom(json, options.quantization)
                                          : OpenFiles(folder, json, options, config));
  return Decoder(std::move(config), std::move(source));
}

absl::StatusOr<Decoder> ReopenDecoder(const LoadedModel& model) {
  ASSIGN_OR_RETURN(Decoder decoder, OpenDecoder(model.folder, model.options));
  decoder.UseFp8Kv(model.kv_scales);
  return decoder;
}

}  // namespace parley
