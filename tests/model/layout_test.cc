#include <gmock/gmock.h>

#include <cmath>
#include <functional>

#include "kernels/sampling.h"
#include "worker/checkpoint/weight_storage.h"
#include "worker/model/layout_check.h"

namespace parley {
namespace {

using testing::HasSubstr;

// From -0.5 to 0.5.
float Noise(int64_t a, int64_t b = 0) {
  return static_cast<float>(MixBits(MixBits(a + 1) + b) % 1000) / 1000 - 0.5f;
}

std::string Verdict(const Weights& up, const Weights& down) {
  const Op layer[] = {LinearOp{.weights = std::make_shared<Weights>(up), .output = ToActivation{}},
                      LinearOp{.weights = std::make_shared<Weights>(down)}};
  return FindScrambledLayout(layer);
}

// An 8B model's queries: 32 heads of 128, and 32 groups.
constexpr int kOutputs = 4096;
constexpr int kGroups = 32;
constexpr int kHead = 128;

std::string VerdictOnScales(const std::function<float(int output, int group)>& octaves) {
  Weights weights{kOutputs, kGroups * 32};
  std::vector<float>& scales = MakeGrouped(weights, 32).scales;
  for (int i = 0; i < kOutputs * kGroups; ++i)
    scales[i] = std::exp2(octaves(i / kGroups, i % kGroups));
  return Verdict(weights, weights);
}

float Trained(int output, int group) {
  return Noise(output, -1) + Noise(-2, group) + Noise(output, group) / 2;
}

TEST(LayoutTest, FindsScalesThatWereTransposedEitherWay) {
  EXPECT_EQ(VerdictOnScales(Trained), "");
  EXPECT_THAT(VerdictOnScales([](int output, int group) {
                const int i = output * kGroups + group;
                return Trained(i % kOutputs, i / kOutputs);
              }),
              HasSubstr("look transposed"));
  EXPECT_THAT(VerdictOnScales([](int output, int group) {
                const int i = group * kOutputs + output;
                return Trained(i / kGroups, i % kGroups);
              }),
              HasSubstr("look transposed"));
}

TEST(LayoutTest, PassesScalesWithOtherPatternsOrNone) {
  EXPECT_EQ(VerdictOnScales([](int, int) { return 0; }), "");
  EXPECT_EQ(VerdictOnScales([](int output, int group) { return Noise(output, group); }), "");
  EXPECT_EQ(VerdictOnScales([](int output, int group) { return Noise(output / kHead, group); }), "")
      << "FP8's blocks";
  EXPECT_EQ(VerdictOnScales([](int output, int group) { return Trained(output % kHead, group); }),
            "")
      << "copies of one head";
  for (const float strength : {0.5f, 1.0f, 4.0f}) {
    EXPECT_EQ(VerdictOnScales([&](int output, int group) {
                return strength * Noise(output / kHead, group + kGroups) + Noise(output, group) / 2;
              }),
              "")
        << "heads that favour some groups, by " << strength;
  }
}

// Each neuron writes along what it reads. Column j of each product holds what belongs at order[j].
std::string VerdictOnCodes(const std::vector<int>& order) {
  constexpr int kWidth = 256;
  Weights up{kWidth, kWidth};
  Weights down = up;
  for (Weights* weights : {&up, &down}) {
    GroupedWeights& grouped = MakeGrouped(*weights, kWidth, GroupedWeights::Code::kUint8);
    std::ranges::fill(grouped.scales, 1);
    std::ranges::fill(grouped.zeros, 128);
    for (int i = 0; i < kWidth * kWidth; ++i) {
      const int output = i / kWidth;
      const int input = i % kWidth / 8 * 8 + order[i % 8];
      const float value =
          weights == &up ? Noise(output, input) : Noise(input, output) + 2 * Noise(-i);
      grouped.codes[i] = static_cast<uint8_t>(128 + 80 * value);
    }
  }
  return Verdict(up, down);
}

TEST(LayoutTest, FindsCodesInAnotherOrder) {
  EXPECT_EQ(VerdictOnCodes({0, 1, 2, 3, 4, 5, 6, 7}), "");
  EXPECT_THAT(VerdictOnCodes({1, 0, 3, 2, 5, 4, 7, 6}), HasSubstr("swapped in pairs"));
  EXPECT_THAT(VerdictOnCodes({7, 6, 5, 4, 3, 2, 1, 0}), HasSubstr("reversed"));
  EXPECT_THAT(VerdictOnCodes({3, 2, 1, 0, 7, 6, 5, 4}), HasSubstr("big-endian"));
  EXPECT_THAT(VerdictOnCodes({0, 2, 4, 6, 1, 3, 5, 7}), HasSubstr("AWQ"));
}

}  // namespace
}  // namespace parley
