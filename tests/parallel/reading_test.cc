#include "absl/strings/str_format.h"
#include "tests/model/served_model.h"
#include "tests/parallel/local_ranks.h"
#include "worker/parallel/load_shard.h"

namespace parley {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

// Loads on two ranks, of which the second has a copy whose tensors are spoiled at one end.
std::string LoadWithSpoiledCopy(const std::filesystem::path& folder, std::string_view suffix,
                                bool own_part) {
  ModelCopy spoiled(folder);
  for (auto& [name, tensor] : spoiled.tensors) {
    if (!name.ends_with(suffix)) continue;
    const size_t at = own_part ? tensor.bytes.size() - 4 : 0;
    // Where it is not read, it may as well be a NaN.
    tensor.bytes.replace(at, 4, 4, own_part ? '\x11' : '\xFF');
  }
  spoiled.Save();
  const LocalRanks ranks(2, [&](ShardBackend& shard) {
    return LoadShard(shard.group().rank() == 0 ? folder : spoiled.path(), {}, shard).status();
  });
  return std::string(ranks.loaded().message());
}

TEST(ReadingTest, ARankReadsOnlyItsPartAndAnotherCopyVouchesForThat) {
  struct Case {
    const char* model;
    const char* tensor;
    std::vector<const char*> modules;  // Those whose first bytes are a whole run from rank 1's.
  };
  const Case cases[] = {
      {"models/tiny-chat", "weight", {"q_proj", "o_proj", "up_proj", "down_proj"}},
      {"formats/gptq-3bit-v1", "qweight", {"q_proj", "o_proj", "up_proj", "down_proj"}},
      {"formats/gptq-act-order", "qweight", {"q_proj", "o_proj"}},
      {"formats/awq", "qweight", {"o_proj", "down_proj"}},
      {"formats/ct-w4a16", "weight_packed", {"q_proj", "up_proj"}},
      {"formats/fp8-static", "weight", {"q_proj", "up_proj"}},
      {"formats/bnb-nf4", "weight", {"q_proj", "up_proj"}}};
  for (const auto& [model, tensor, modules] : cases) {
    const ModelCopy original(std::filesystem::path("tests/fixtures") / model);
    for (const char* module : modules) {
      const std::string suffix = absl::StrFormat("%s.%s", module, tensor);
      SCOPED_TRACE(absl::StrFormat("%s %s", model, suffix));
      EXPECT_EQ(LoadWithSpoiledCopy(original.Save(), suffix, /*own_part=*/false), "");
      EXPECT_THAT(LoadWithSpoiledCopy(original.path(), suffix, /*own_part=*/true),
                  HasSubstr("rank 1 has another checkpoint than rank 0"));
    }
  }
}

TEST(ReadingTest, OnlyPartsOfOtherCopiesAreHashedTwice) {
  EXPECT_THAT(ChooseCheckers({"a", "a", "a"}), ElementsAre(-1, -1, -1));
  EXPECT_THAT(ChooseCheckers({"a", "a", "b", "b", "c", "c"}), ElementsAre(-1, -1, 0, 1, 2, 3));
  EXPECT_THAT(ChooseCheckers({"a", "b", "b", "a", "b"}), ElementsAre(-1, 0, 0, -1, 0));
}

TEST(ReadingTest, PartsAddUpToTheWholeHoweverAMatrixIsCut) {
  std::vector<float> values(160 * 200);
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i % 7);
  const Tensor tensor = {"matrix", DType::kF32, {160, 200}, std::as_bytes(std::span(values))};
  const auto sum = [&](const std::vector<Window>& windows) {
    PartDigest all;
    for (int rank = 0; rank < std::max<int>(1, windows.size()); ++rank) {
      all.Add(tensor, MatrixRows::kOutputs, {.outputs = 160, .inputs = 200, .windows = windows},
              rank);
    }
    EXPECT_EQ(all.owned_bytes, std::ssize(tensor.bytes));
    return all;
  };
  const PartDigest whole = sum({});
  const PartDigest by_input = sum({{{{0, 160}}, {0, 64}}, {{{0, 160}}, {64, 200}}});
  const PartDigest overlapping =
      sum({{{{0, 32}, {96, 128}}, {0, 200}}, {{}, {0, 200}}, {{{32, 160}}, {0, 200}}});
  EXPECT_EQ(by_input, whole);
  EXPECT_EQ(overlapping.owned, whole.owned);
  EXPECT_EQ(overlapping.shared_bytes, 32 * 200 * 4);
  std::swap_ranges(&values[0], &values[32], &values[32]);
  EXPECT_NE(sum({}).owned, whole.owned);
}

}  // namespace
}  // namespace parley
