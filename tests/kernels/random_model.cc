#include "tests/kernels/random_model.h"

#include <cmath>
#include <numeric>
#include <utility>

namespace parley {
namespace {

DenseWeights RandomDense(Random& random, const std::vector<float>& deviations, int inputs) {
  DenseWeights dense;
  dense.values.reserve(deviations.size() * inputs);
  for (const float deviation : deviations) {
    for (int i = 0; i < inputs; ++i) dense.values.push_back(ToBf16(random.Normal() * deviation));
  }
  return dense;
}

GroupedWeights RandomGrouped(Random& random, const std::vector<float>& deviations, int inputs,
                             const WeightKind& kind) {
  const bool whole_row = kind.group_size == kWholeRow;
  GroupedWeights grouped{kind.code, whole_row ? RoundUp(inputs, 128) : kind.group_size};
  const bool fp8 = kind.code == GroupedWeights::Code::kFp8;
  const bool bytes = kind.code == GroupedWeights::Code::kUint8;
  // Of what a scale multiplies.
  const float spread = fp8 ? 100 : bytes ? (whole_row ? 74 : 104) : 6.5f;
  if (kind.code == GroupedWeights::Code::kTable4) grouped.table = random.Normals(16, 0, spread);
  if (kind.reordered) grouped.input_order = random.Permutation(inputs);
  for (const float deviation : deviations) {
    for (int i = 0; i < inputs * grouped.code_bits() / 8; ++i) {
      // Every fourth FP8 code or so is subnormal.
      grouped.codes.push_back(
          fp8 ? ToFp8(random.Normal() * (random.Below(4) == 0 ? 0.005f : spread)).bits
              : random.Below(256));
    }
    for (int i = 0; i < inputs; i += grouped.group_size) {
      grouped.scales.push_back(deviation / spread * (1 + 0.25f * random.Normal()));
      if (grouped.has_zeros())
        grouped.zeros.push_back(whole_row ? 128 : random.Below(bytes ? 256 : 16));
    }
  }
  return grouped;
}

Int8Weights RandomInt8(Random& random, const std::vector<float>& deviations, int inputs,
                       const WeightKind& kind) {
  Int8Weights int8{.input_scale = kind.input_scale,
                   .input_zero = kind.input_zero,
                   .outlier_threshold = kind.outlier_threshold};
  for (const float deviation : deviations) {
    for (int i = 0; i < inputs; ++i)
      int8.values.push_back(static_cast<int8_t>(random.Below(256) - 128));
    int8.scales.push_back(deviation / 74 * (1 + 0.1f * random.Normal()));
  }
  return int8;
}

Fp8Weights RandomFp8(Random& random, const std::vector<float>& deviations, int inputs,
                     const WeightKind& kind) {
  Fp8Weights fp8{.input_scale = kind.input_scale};
  if (kind.input_limit) fp8.input_limit = *kind.input_limit;
  for (const float deviation : deviations) {
    // Some outputs reach the largest value, and some are all subnormal.
    const float spread = random.Below(8) == 0 ? 0.005f : 100 + 20 * random.Normal();
    for (int i = 0; i < inputs; ++i) fp8.values.push_back(ToFp8(random.Normal() * spread));
    fp8.scales.push_back(deviation / spread);
  }
  return fp8;
}

TestModel Decoder(const WeightKind& kind, const DecoderShape& shape, bool like_opt) {
  Random random(1);
  TestModel model;
  model.num_adapters = shape.adapters ? kNumAdapters : 0;
  const HeadShape& heads = shape.heads;
  const auto table = RandomWeights(random, kDense, shape.vocab_size, shape.hidden);
  const BufferId residual = model.Embed(table);
  const BufferId attended = model.AddBuffer(BufferType::kBf16, heads.query_heads * heads.head_dim);
  const BufferId activated = model.AddBuffer(BufferType::kBf16, shape.intermediate);
  const auto rope = like_opt ? nullptr : MakeRope(heads.head_dim, 10000, 1);

  ToResidual block_output{residual};
  if (shape.added_norms) {
    std::get<EmbedOp>(model.ops[0]).scale = 13.86f;
    block_output = {model.AddBuffer(BufferType::kFloat, shape.hidden), /*accumulate=*/false};
  }

  const auto add_linear = [&](BufferId input, int outputs, decltype(LinearOp::output) output) {
    LinearOp op{.input = input, .output = std::move(output)};
    const int inputs = model.buffers[static_cast<int>(input)].width;
    const bool tied = !like_opt && std::holds_alternative<ToLogits>(op.output);
    op.weights = tied ? table : RandomWeights(random, kind, outputs, inputs);
    if (like_opt) op.bias = random.Normals(outputs, 0, 0.1f);
    if (!like_opt && input == residual) op.norm = RandomNorm(random, Norm::Kind::kRms, inputs);
    if (shape.adapters) op.adapters = RandomAdapters(random, op);
    model.ops.emplace_back(std::move(op));
    if (like_opt && input != residual) {
      model.ops.emplace_back(NormOp{RandomNorm(random, Norm::Kind::kLayer, outputs), residual});
    } else if (shape.added_norms && input != residual) {
      model.ops.emplace_back(
          NormOp{RandomNorm(random, Norm::Kind::kRms, outputs), block_output.output, residual});
    }
  };

  if (like_opt) {
    const auto positions =
        RandomWeights(random, kDense, model.limits.max_context + 2, shape.hidden);
    model.ops.emplace_back(EmbedOp{positions, 2, residual, /*accumulate=*/true});
  }
  for (int layer = 0; layer < shape.layers; ++layer) {
    ToAttention to{.layer = layer, .heads = heads, .rope = rope};
    if (shape.fp8_kv) to.fp8_kv = SmallKvScales(heads.kv_heads);
    add_linear(residual, (heads.query_heads + 2 * heads.kv_heads) * heads.head_dim, to);
    AttentionOp attention{1 / std::sqrt(static_cast<float>(heads.head_dim)),
                          layer % 2 * shape.odd_layer_window, attended};
    if (shape.adapters) attention.adapters = RandomAdapters(random, heads);
    model.ops.emplace_back(attention);
    add_linear(attended, shape.hidden, block_output);
    if (shape.experts) {
      model.ops.emplace_back(RandomExperts(random, kind, *shape.experts, residual, shape.hidden));
      continue;
    }
    add_linear(
        residual, shape.intermediate * (like_opt ? 1 : 2),
        ToActivation{activated, like_opt ? Activation::kGelu : Activation::kSilu, !like_opt});
    add_linear(activated, shape.hidden, block_output);
  }
  add_linear(residual, shape.vocab_size, ToLogits{});
  return model;
}

}  // namespace

// The sum of four uniform numbers: never beyond 3.5.
float Random::Normal() {
  const uint64_t bits = Next();
  const uint64_t sum =
      (bits & 0xFFFF) + (bits >> 16 & 0xFFFF) + (bits >> 32 & 0xFFFF) + (bits >> 48);
  return (static_cast<float>(sum) / 0xFFFF - 2) * 1.7320508f;
}

std::vector<float> Random::Normals(size_t count, float mean, float deviation) {
  std::vector<float> values(count);
  for (float& value : values) value = mean + deviation * Normal();
  return values;
}

std::vector<int32_t> Random::Integers(int count, int limit) {
  std::vector<int32_t> values(count);
  for (int32_t& value : values) value = Below(limit);
  return values;
}

std::vector<int32_t> Random::Permutation(int count) {
  std::vector<int32_t> values(count);
  std::iota(values.begin(), values.end(), 0);
  for (int i = 1; i < count; ++i) std::swap(values[i], values[Below(i + 1)]);
  return values;
}

std::shared_ptr<Weights> RandomWeights(Random& random, const WeightKind& kind, int outputs,
                                       int inputs, OutputScales scales) {
  constexpr float kCycle[] = {0.01f, 0.1f, 1, 10};
  std::vector<float> deviations(outputs, 1 / std::sqrt(static_cast<float>(inputs)));
  if (scales == OutputScales::kCycled) {
    for (int output = 0; output < outputs; ++output) deviations[output] *= kCycle[output % 4];
  }
  auto weights = std::make_shared<Weights>(Weights{outputs, inputs});
  if (kind.family == WeightKind::Family::kFp8) {
    weights->data = RandomFp8(random, deviations, inputs, kind);
  } else if (kind.family == WeightKind::Family::kInt8) {
    weights->data = RandomInt8(random, deviations, inputs, kind);
  } else if (kind.family == WeightKind::Family::kGrouped) {
    weights->data = RandomGrouped(random, deviations, inputs, kind);
  } else {
    weights->data = RandomDense(random, deviations, inputs);
  }
  return weights;
}

std::shared_ptr<Weights> DenseFrom(int inputs, const std::vector<float>& values) {
  DenseWeights dense;
  for (const float value : values) dense.values.push_back(ToBf16(value));
  const int outputs = static_cast<int>(values.size()) / inputs;
  return std::make_shared<Weights>(Weights{outputs, inputs, std::move(dense)});
}

std::shared_ptr<Weights> Identity(int size) {
  std::vector<float> values(size * size);
  for (int i = 0; i < size; ++i) values[i * size + i] = 1;
  return DenseFrom(size, values);
}

Norm RandomNorm(Random& random, Norm::Kind kind, int width) {
  Norm norm{kind, 1e-5f, random.Normals(width, 1, 0.2f)};
  if (kind == Norm::Kind::kLayer) norm.bias = random.Normals(width, 0, 0.2f);
  return norm;
}

std::shared_ptr<Rope> MakeRope(int head_dim, float base, float multiplier) {
  auto rope = std::make_shared<Rope>(Rope{.multiplier = multiplier});
  for (int i = 0; i < head_dim; i += 2) {
    rope->frequencies.push_back(std::pow(base, -static_cast<float>(i) / head_dim));
  }
  return rope;
}

Adapters<LinearAdapter> RandomAdapters(Random& random, const LinearOp& op) {
  const int outputs = op.weights->outputs;
  const int inputs = op.weights->inputs;
  const auto make = [&](int rank, bool with_vectors) {
    auto adapter = std::make_shared<LinearAdapter>(LinearAdapter{.rank = rank});
    const std::vector<float> down(rank, 1 / std::sqrt(static_cast<float>(inputs)));
    const std::vector<float> up(rank, 0.5f / std::sqrt(static_cast<float>(rank)));
    adapter->down = RandomDense(random, down, inputs).values;
    adapter->up = RandomDense(random, up, outputs).values;
    if (!with_vectors) return adapter;
    if (op.norm) adapter->norm = RandomNorm(random, op.norm->kind, inputs);
    adapter->bias = random.Normals(outputs, 0, 0.2f);
    adapter->scale = random.Normals(outputs, 0.9f, 0.2f);
    return adapter;
  };
  return {make(45, true), make(8, false), nullptr, make(0, true), make(kMaxAdapterRank, false)};
}

Adapters<AttentionAdapter> RandomAdapters(Random& random, const HeadShape& heads) {
  const auto make = [&](int length) {
    const int size = length * heads.kv_heads * heads.head_dim;
    return std::make_shared<AttentionAdapter>(
        AttentionAdapter{length, random.Normals(size, 0, 1), random.Normals(size, 0, 1),
                         random.Normals(heads.query_heads, 0, 0.5f)});
  };
  return {make(10), make(kMaxAdapterLength), nullptr, make(0), make(1)};
}

KvScales SmallKvScales(int kv_heads) {
  KvScales scales;
  for (int head = 0; head < kv_heads; ++head) {
    scales.keys.push_back(0.0071f + 0.013f * static_cast<float>(head));
    scales.values.push_back(0.0047f + 0.021f * static_cast<float>(head));
  }
  return scales;
}

ExpertsOp RandomExperts(Random& random, const WeightKind& kind, const ExpertsShape& shape,
                        BufferId input, int width) {
  ExpertsOp op{.input = input,
               .norm = RandomNorm(random, Norm::Kind::kRms, width),
               .router = RandomWeights(random, kDense, shape.experts, width),
               .experts_per_token = shape.per_token,
               .renormalize = true,
               .output = {input}};
  const std::vector<float> table = random.Normals(16, 0, 6.5f);
  for (int expert = 0; expert < shape.experts; ++expert) {
    WeightKind own = kind;
    if (own.input_scale) *own.input_scale *= 0.5f + 0.3f * static_cast<float>(expert % 4);
    const auto make = [&](int outputs, int inputs) {
      const std::shared_ptr<Weights> weights = RandomWeights(random, own, outputs, inputs);
      auto* grouped = std::get_if<GroupedWeights>(&weights->data);
      if (grouped != nullptr && !grouped->table.empty()) grouped->table = table;
      return weights;
    };
    op.gate_up.push_back(make(2 * shape.inner, width));
    op.down.push_back(make(width, shape.inner));
  }
  return op;
}

BufferId TestModel::AddBuffer(BufferType type, int width) {
  buffers.push_back({type, width});
  return static_cast<BufferId>(buffers.size() - 1);
}

BufferId TestModel::Embed(const std::shared_ptr<const Weights>& table) {
  const BufferId buffer = AddBuffer(BufferType::kFloat, table->inputs);
  ops.emplace_back(EmbedOp{.table = table, .output = buffer});
  return buffer;
}

TestModel LlamaLike(const WeightKind& kind, const DecoderShape& shape) {
  return Decoder(kind, shape, /*like_opt=*/false);
}

TestModel OptLike(const WeightKind& kind, const DecoderShape& shape) {
  return Decoder(kind, shape, /*like_opt=*/true);
}

}  // namespace parley
