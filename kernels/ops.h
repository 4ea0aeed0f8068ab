#pragma once

#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "kernels/weights.h"

// The operations that a model is made of. A model lists them once; a back end runs the list for
// every step. Each works on all of the step's rows, one row for each token.
namespace parley {

// Names a [rows, width] array of activations, from Backend::AddBuffer.
enum class BufferId : int {};

enum class BufferType {
  kFloat,  // FP32: the residual stream.
  kBf16,   // Rounded to BF16 when written: what passes from one product to the next.
};

struct Norm {
  enum class Kind { kRms, kLayer };
  Kind kind = Kind::kRms;
  float epsilon = 0;
  std::vector<float> gain;  // [width]
  std::vector<float> bias;  // [width], or empty; only with kLayer.
};

struct Rope {
  // The angle of pair (i, i + head_dim / 2) is the FP32 product position * frequencies[i].
  std::vector<float> frequencies;  // [head_dim / 2]
  // Scales both cosine and sine. A pair of frequency 0 is neither turned nor scaled.
  float multiplier = 1;
};

// The same for every layer of a model.
struct HeadShape {
  int query_heads = 0;
  int kv_heads = 0;
  int head_dim = 0;

  bool operator==(const HeadShape&) const = default;
};

// A table that is one rank's run of a larger one. Tokens outside it have rows of zeros.
struct TablePart {
  int first_token = 0;
  int all_tokens = 0;
};

// output (+)= scale * table[token], or scale * table[position + position_offset], in FP32.
struct EmbedOp {
  std::shared_ptr<const Weights> table;  // Dense.
  std::optional<int> position_offset;
  BufferId output{};  // kFloat
  bool accumulate = false;
  float scale = 1;
  std::optional<TablePart> part;  // Not with position_offset.
};

// Normalizes a kFloat buffer in place, for models that norm after the residual sum.
struct NormOp {
  Norm norm;
  BufferId buffer{};
  // Another kFloat buffer. If set, add_to += norm(buffer), and `buffer` may be normed or left as it
  // is.
  std::optional<BufferId> add_to;
};

// output (+)= y
struct ToResidual {
  BufferId output{};  // kFloat
  bool accumulate = true;
};

enum class Activation { kSilu, kRelu, kGelu, kGeluTanh };

// output = f(y), or f(gate) * up where y is [gate; up].
struct ToActivation {
  BufferId output{};  // kBf16; any columns past the outputs stay zero.
  Activation activation = Activation::kSilu;
  bool gated = false;
};

// The cache holds FP8(x / scale), saturated. K and V go from FP32 straight to FP8, and are widened
// before the products.
struct KvScales {
  std::vector<float> keys;    // [kv_heads]
  std::vector<float> values;  // [kv_heads]
};

// y is [Q; K; V]. Normalizes and rotates each Q and K head in FP32, rounds to BF16, writes K and V
// to the layer's cache and keeps Q for the AttentionOp that follows.
struct ToAttention {
  int layer = 0;
  HeadShape heads;
  std::optional<Norm> query_norm;  // kRms over head_dim. Both norms are set, or neither.
  std::optional<Norm> key_norm;
  std::shared_ptr<const Rope> rope;  // Null for none. Layers that rotate alike share the object.
  std::optional<KvScales> fp8_kv;    // In every layer, or in none.
  // The other shapes, if any, that other ranks have. They decide no value here.
  std::vector<HeadShape> other_heads;
};

// y is the FP32 logits, computed for the plan's sample rows alone. Ends a model.
struct ToLogits {
  // If set, y is this rank's run of the logits. Every rank then gets all of them, and samples.
  std::vector<int> rank_outputs;
};

inline constexpr int kMaxAdapterRank = 384;  // Of one fused product: the sum over its parts.
inline constexpr int kMaxAdapterLength = 64;

// y = scale * (x * weights^T + op.bias + (x * down^T) * up + bias), where x is the normed input
// before any quantization or reordering. Whatever is empty is left out.
struct LinearAdapter {
  std::optional<Norm> norm;  // Replaces the operation's; the same kind and epsilon.
  int rank = 0;
  std::vector<Bf16> down;  // [rank, inputs]
  // [rank, outputs], with LoRA's factor in it; zeros outside each part of a fused product.
  std::vector<Bf16> up;
  std::vector<float> bias;   // [outputs]
  std::vector<float> scale;  // [outputs]
};

// output += gates[head] * softmax(scale * q * keys^T) * values, with no mask.
struct AttentionAdapter {
  int length = 0;             // 0 for none.
  std::vector<float> keys;    // [length, kv_heads * head_dim], ordered as K is; not rotated
  std::vector<float> values;  // [length, kv_heads * head_dim]
  std::vector<float> gates;   // [query_heads]
};

// By SequenceChunk::adapter. A null or missing entry leaves the operation unchanged.
template <typename Adapter>
using Adapters = std::vector<std::shared_ptr<const Adapter>>;

// y = norm(input) * weights^T + bias, accumulated in FP32. A tied output head passes the same
// `weights` object as its EmbedOp, and the back end stores it once.
struct LinearOp {
  BufferId input{};
  std::optional<Norm> norm;  // Only on a kFloat input.
  std::shared_ptr<const Weights> weights;
  std::vector<float> bias;  // [outputs], or empty.
  std::variant<ToResidual, ToActivation, ToAttention, ToLogits> output;
  Adapters<LinearAdapter> adapters;
};

// Causal attention of the last ToAttention's queries over its layer's cache.
struct AttentionOp {
  float scale = 0;    // Multiplies the scores.
  int window = 0;     // Position q sees keys above q - window; 0 for no limit.
  BufferId output{};  // kBf16; any columns past query_heads * head_dim stay zero.
  Adapters<AttentionAdapter> adapters;
};

// A mixture of experts. With x = norm(input), each row takes the FP32 softmax of x * router^T and
// chooses the `experts_per_token` largest logits; the lowest index wins a tie. Then
// output (+)= the sum of probability * down(BF16(f(gate) * up)), added up in FP32 from the
// likeliest expert to the least, where x * gate_up^T is [gate; up].
struct ExpertsOp {
  BufferId input{};  // kFloat
  Norm norm;
  std::shared_ptr<const Weights> router;  // Dense, [experts, width].
  int experts_per_token = 0;
  bool renormalize = false;  // The chosen probabilities are divided by their sum.
  // One of each for every expert; both are null for an expert that another rank holds, which adds
  // nothing here. At least one is held. All of a list have one kind, code, group size and shape,
  // and no input_order or outlier_threshold. Input scales are all static, and may then differ, or
  // all dynamic.
  std::vector<std::shared_ptr<const Weights>> gate_up;
  std::vector<std::shared_ptr<const Weights>> down;
  Activation activation = Activation::kSilu;
  ToResidual output;
};

// On every rank, buffer = (rank 0's buffer + rank 1's) + ..., in FP32.
struct SumRanksOp {
  BufferId buffer{};  // kFloat
};

using Op = std::variant<EmbedOp, NormOp, LinearOp, AttentionOp, ExpertsOp, SumRanksOp>;

}  // namespace parley
