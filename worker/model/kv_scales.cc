#include "worker/model/kv_scales.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "common/status.h"
#include "worker/model/scoring.h"

namespace parley {
namespace {

constexpr int kPassageTokens = 96;
// Other text and later positions reach further. FP8 is a float, so room costs almost no precision.
constexpr float kHeadroom = 4;
constexpr float kSmallestRange = 1e-6f;

// As [layer][keys, values][kv_head].
absl::StatusOr<std::vector<float>> MeasureRanges(const LoadedModel& model,
                                                 const RankReading& reading) {
  const Fp8KvOptions& asked = *model.options.fp8_kv;
  ASSIGN_OR_RETURN(const auto backend, asked.open(asked.device));
  LoadOptions plain = model.options;
  plain.fp8_kv.reset();
  plain.adapters.clear();
  plain.checked_passage.reset();
  RETURN_IF_ERROR(LoadModel(model.folder, plain, *backend, reading).status());
  const int context = std::min(kPassageTokens, model.max_context);
  RETURN_IF_ERROR(ReserveOneSequence(*backend, context, context).status());

  std::vector<std::vector<int32_t>> passages = asked.passages;
  if (passages.empty()) passages.push_back(MadeUpTokens(context, model.vocab_size));
  std::vector<float> largest;
  for (const std::vector<int32_t>& passage : passages) {
    RETURN_IF_ERROR(CheckVocabulary(passage, model.vocab_size));
    const int tokens = std::min(context, static_cast<int>(passage.size()));
    RETURN_IF_ERROR(RunChunk(*backend, std::span(passage).first(tokens), 0).status());
    std::vector<int32_t> pages(CeilDiv(tokens, kPageTokens));
    std::iota(pages.begin(), pages.end(), 0);
    ASSIGN_OR_RETURN(const std::vector<float> ranges, backend->ReadKvRanges(pages, tokens));
    largest.resize(ranges.size(), kSmallestRange);
    for (size_t i = 0; i < ranges.size(); ++i) {
      if (!std::isfinite(ranges[i])) return InvalidArgument("the keys or values are not finite");
      largest[i] = std::max(largest[i], ranges[i]);
    }
  }
  return largest;
}

}  // namespace

absl::StatusOr<std::vector<KvScales>> ChooseKvScales(const LoadedModel& model, Decoder& decoder,
                                                     const RankReading& reading) {
  ASSIGN_OR_RETURN(std::vector<KvScales> scales, decoder.StoredKvScales());
  if (!scales.empty()) return scales;
  absl::StatusOr<std::vector<float>> ranges = MeasureRanges(model, reading);
  RETURN_IF_ERROR(WithContext(ranges.status(), "measuring the scales of the FP8 cache"));
  for (float& range : *ranges) range *= kHeadroom / kFp8Max;
  const std::ptrdiff_t heads = decoder.config().heads.kv_heads;
  for (auto next = ranges->begin(); next != ranges->end(); next += 2 * heads) {
    scales.push_back({{next, next + heads}, {next + heads, next + 2 * heads}});
  }
  return scales;
}

}  // namespace parley
