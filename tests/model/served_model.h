#pragma once

#include <optional>

#include "kernels/devices.h"
#include "tests/checkpoint/support.h"
#include "tests/model/tampering.h"
#include "worker/model/loader.h"
#include "worker/model/quality_check.h"

namespace parley {

inline constexpr char kSmolLm2[] = "HuggingFaceTB/SmolLM2-135M-Instruct";
inline constexpr char kGpt2[] = "openai-community/gpt2";

std::filesystem::path TinyModel(const std::string& name);

// From the hub cache, or else from the hub.
std::optional<std::filesystem::path> RealModel(const std::string& name);

// The built-in ones.
std::vector<Passage> Passages(const std::filesystem::path& tokenizer_folder);

// What a script in scripts/fixtures/ recorded of the original implementation.
struct Reference {
  std::vector<int32_t> tokens;
  std::vector<float> logprobs;
  double bf16_error = 0;

  static Reference Read(const std::filesystem::path& file);
  static Reference Of(const std::string& model);
  double MeanError(std::span<const float> ours) const;
};

// The error of loading on the CPU; empty for success.
std::string LoadError(const std::filesystem::path& folder, const LoadOptions& options = {});

// The weights of each LinearOp, in order.
std::vector<LinearOp> LoadLinears(const std::filesystem::path& folder,
                                  const LoadOptions& options = {});

std::vector<float> DequantizeAll(const Weights& weights);

inline namespace test {

// A model that is ready for one sequence.
class ServedModel {
 public:
  ServedModel(Device device, const std::filesystem::path& folder, const LoadOptions& options = {},
              Tampering tampering = {}, int max_context = 512);

  const LoadedModel& model() const { return model_; }
  std::vector<float> Logprobs(std::span<const int32_t> tokens, int step_rows = kStepRows);
  absl::StatusOr<QualityReport> Check(std::span<const Passage> passages);

 private:
  static constexpr int kStepRows = 128;

  std::unique_ptr<Backend> backend_;
  LoadedModel model_;
  StepLimits limits_;
};

}  // namespace test

// Each test runs as Devices/DeviceTest.NAME/{cpu,cuda}.
class DeviceTest : public testing::TestWithParam<Device> {
 protected:
  void SetUp() override;
};

}  // namespace parley
