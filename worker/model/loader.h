#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/devices.h"
#include "worker/model/adapters/adapter.h"
#include "worker/model/weight_source.h"

namespace parley {

// kAuto serves a checkpoint as it is. The others need a float checkpoint.
enum class QuantizationRequest { kAuto, kNone, kInt4, kLlmInt8, kFp8 };

// Reads the value of --quantization.
absl::StatusOr<QuantizationRequest> ParseQuantizationRequest(std::string_view name);

// Where the checkpoint has no scales for an FP8 cache, the model is first loaded on a back end of
// its own to measure them.
struct Fp8KvOptions {
  BackendOptions device;
  std::vector<std::vector<int32_t>> passages;  // Fixed text, never traffic.
  std::function<absl::StatusOr<std::unique_ptr<Backend>>(const BackendOptions&)> open = OpenBackend;
};

class AdapterSet;
class Baselines;
struct ModelConfig;

// Has a source read no more than one rank's part. It is called before the first matrix is read.
using RankReading =
    std::function<absl::Status(const ModelConfig&, const AdapterSet&, WeightSource&)>;

struct LoadOptions {
  QuantizationRequest quantization = QuantizationRequest::kAuto;
  std::filesystem::path weights_file;  // Where the weights lie apart from config.json.
  bool random_weights = false;
  std::optional<Fp8KvOptions> fp8_kv;  // Unset: the cache is BF16.
  std::vector<AdapterOption> adapters;
  int max_context = 0;  // What the user asked for, if anything. It picks LongRoPE's factors.
  // Where a quality check will follow: its first passage, if it has any. Its Baselines are then
  // worked out during the load.
  std::optional<std::vector<int32_t>> checked_passage;
};

// What most of the decoder layers' weights are at run time.
struct QuantizationInfo {
  enum class Mode {
    kNone,
    kInt4,
    kInt8,
    kLlmInt8,
    kW8A8,
    kFp8,
    kNf4,
    kFp4
  };  // kInt8: weights only
  Mode mode = Mode::kNone;
  std::string format = "float";  // Of the checkpoint: "float", "gptq", "awq", "random"...
  bool at_load = false;          // Parley quantized a float checkpoint.
  int bits = 16;
  int group_size = 0;                    // 0 where scales are not grouped.
  std::string activation_type = "bf16";  // Or "fp8", "int8".
  bool static_activation_scales = false;
  std::string kv_type = "bf16";  // Or "fp8".

  // One line for people, such as "int4, groups of 128, from gptq".
  std::string Describe() const;
};

struct LoadedModel {
  // 32 hex digits that change with anything in the config or the weights that changes a logit, but
  // not with the number of ranks.
  std::string Fingerprint() const;

  std::filesystem::path folder;
  LoadOptions options;

  std::string family;  // config.json's model_type.
  int vocab_size = 0;
  int max_context = 0;       // As trained. No sequence may be longer.
  int extended_context = 0;  // If not 0, LoadOptions::max_context can raise max_context to this.
  int64_t parameters = 0;
  std::optional<int32_t> begin_token;
  std::vector<int32_t> end_tokens;
  // From generation_config.json. The temperature is 0 unless it sets do_sample.
  SamplingParams default_sampling;
  QuantizationInfo quantization;
  std::vector<KvScales> kv_scales;  // For each layer, if the cache is FP8.
  std::string fingerprint_but_matrices;
  std::map<int, PartDigest> matrices;   // By rank. Fingerprint needs every rank's.
  std::vector<LoadedAdapter> adapters;  // By SequenceChunk::adapter.

  // Written by the first layer alone, so that the quality check can read them after a step.
  BufferId first_attention{};
  BufferId first_activation{};           // Or the output of its experts.
  std::vector<Op> probe_input;           // With a table of just ProbeTokens.
  std::vector<std::vector<Op>> outline;  // Of each call of the decoder, for ReadLateAdapter.
  std::string scrambled_layout;  // The first that FindScrambledLayout found, with its layer.
  std::shared_ptr<const Baselines> baselines;  // Null without LoadOptions::checked_passage.
};

// Adds the model's buffers and operations to an empty back end. Reserve comes next. After an
// error, the back end holds part of a model and is of no further use.
absl::StatusOr<LoadedModel> LoadModel(const std::filesystem::path& folder,
                                      const LoadOptions& options, Backend& backend,
                                      const RankReading& reading = {});

}  // namespace parley
