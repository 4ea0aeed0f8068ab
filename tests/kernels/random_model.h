#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "kernels/model_shape.h"

namespace parley {

// The same numbers on every machine.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(MixBits(seed)) {}

  int Below(int limit) { return static_cast<int>((Next() >> 32) * limit >> 32); }
  float Normal();
  std::vector<float> Normals(size_t count, float mean, float deviation);
  std::vector<int32_t> Integers(int count, int limit);
  std::vector<int32_t> Permutation(int count);

 private:
  uint64_t Next() { return MixBits(state_ += 0x9E3779B97F4A7C15); }

  uint64_t state_;
};

struct WeightKind {
  enum class Family { kDense, kGrouped, kFp8, kInt8 };
  const char* name;
  Family family = Family::kDense;
  int group_size = 0;
  GroupedWeights::Code code = GroupedWeights::Code::kUint4;
  bool reordered = false;
  std::optional<float> input_scale;
  std::optional<float> input_limit;
  int input_zero = 0;
  std::optional<float> outlier_threshold;
};

constexpr WeightKind Grouped(const char* name, int group_size,
                             GroupedWeights::Code code = GroupedWeights::Code::kUint4,
                             bool reordered = false) {
  return {name, WeightKind::Family::kGrouped, group_size, code, reordered};
}

inline constexpr int kWholeRow = 0;  // As a group size. Its zero point is 128.

// The static scales and the limit are so small that the largest activations saturate.
inline constexpr WeightKind kDense = {"bf16"};
inline constexpr WeightKind kInt4 = Grouped("int4, groups of 128", 128);
inline constexpr WeightKind kReorderedInt4 =
    Grouped("int4, groups of 32, reordered", 32, GroupedWeights::Code::kUint4, true);
inline constexpr WeightKind kUint8 =
    Grouped("8-bit codes, one group", kWholeRow, GroupedWeights::Code::kUint8);
inline constexpr WeightKind kTable4 =
    Grouped("table codes, groups of 64", 64, GroupedWeights::Code::kTable4);
inline constexpr WeightKind kBlockFp8 =
    Grouped("fp8 codes, groups of 128", 128, GroupedWeights::Code::kFp8);
inline constexpr WeightKind kFp8 = {"fp8, scaled by token", WeightKind::Family::kFp8};
inline constexpr WeightKind kStaticFp8 = {
    .name = "fp8, static scale", .family = kFp8.family, .input_scale = 0.0077f};
inline constexpr WeightKind kInt8 = {"int8, scaled by token", WeightKind::Family::kInt8};
// Rows have from no outliers to one in ten.
inline constexpr WeightKind kLlmInt8 = {
    .name = "int8 with outliers", .family = kInt8.family, .outlier_threshold = 2.6f};
inline constexpr WeightKind kAllWeightKinds[] = {
    kDense,
    Grouped("int4, groups of 32", 32),
    Grouped("int4, groups of 64", 64),
    kInt4,
    Grouped("int4, groups of 256", 256),
    kReorderedInt4,
    kUint8,
    Grouped("8-bit codes, groups of 32", 32, kUint8.code),
    Grouped("8-bit codes, groups of 128, reordered", 128, kUint8.code, true),
    kTable4,
    kBlockFp8,
    kFp8,
    kStaticFp8,
    {.name = "fp8, scaled by token up to a limit", .family = kFp8.family, .input_limit = 2.5f},
    kInt8,
    kLlmInt8,
    {.name = "int8, static scale", .family = kInt8.family, .input_scale = 0.0231f},
    {.name = "int8, static scale and zero point",
     .family = kInt8.family,
     .input_scale = 0.0231f,
     .input_zero = -19},
};

enum class OutputScales {
  kOne,     // Inputs of deviation 1 give outputs of deviation 1.
  kCycled,  // They give 0.01, 0.1, 1 and 10 in turn.
};

std::shared_ptr<Weights> RandomWeights(Random& random, const WeightKind& kind, int outputs,
                                       int inputs, OutputScales scales = OutputScales::kOne);

// Dense weights from [values.size() / inputs, inputs] values.
std::shared_ptr<Weights> DenseFrom(int inputs, const std::vector<float>& values);

std::shared_ptr<Weights> Identity(int size);

Norm RandomNorm(Random& random, Norm::Kind kind, int width);

std::shared_ptr<Rope> MakeRope(int head_dim, float base, float multiplier);

inline constexpr int kNumAdapters = 5;

// A full one of odd rank, a LoRA, none, one with no rank, and one of the highest rank.
Adapters<LinearAdapter> RandomAdapters(Random& random, const LinearOp& op);

// Of lengths 10, 64, none, 0 and 1.
Adapters<AttentionAdapter> RandomAdapters(Random& random, const HeadShape& heads);

// Each head has its own, and the first head's values are often clipped.
KvScales SmallKvScales(int kv_heads);

struct ExpertsShape {
  int experts = 5;
  int per_token = 2;
  int inner = 64;
};

// Adds to its input. Each expert has a static input scale of its own, if the kind has one.
ExpertsOp RandomExperts(Random& random, const WeightKind& kind, const ExpertsShape& shape,
                        BufferId input, int width);

struct TestModel {
  BufferId AddBuffer(BufferType type, int width);
  // Adds a buffer that holds each token's entry of `table`.
  BufferId Embed(const std::shared_ptr<const Weights>& table);

  std::vector<BufferShape> buffers;
  std::vector<Op> ops;
  StepLimits limits = {.max_context = 512,
                       .rows = 300,
                       .chunks = 160,
                       .samples = 300,
                       .hidden_entries = 8192,
                       .penalty_entries = 4096};
  int num_pages = 200;
  int num_adapters = 0;
};

struct DecoderShape {
  int layers = 2;
  int hidden = 192;
  int intermediate = 320;
  HeadShape heads = {6, 2, 64};
  int vocab_size = 300;
  int odd_layer_window = 70;
  bool fp8_kv = false;
  bool adapters = false;
  bool added_norms = false;  // As in Gemma: embeddings are scaled, and each block's output normed.
  std::optional<ExpertsShape> experts;
};

// RMS norms, RoPE, gated SiLU and a tied head.
TestModel LlamaLike(const WeightKind& kind, const DecoderShape& shape = {});

// Learned positions, biases, GELU, layer norms after the residual sums and a head of its own.
TestModel OptLike(const WeightKind& kind, const DecoderShape& shape = {});

}  // namespace parley
