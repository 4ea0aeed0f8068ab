#include "kernels/cpu/outliers.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace parley::cpu {

void SplitOutliers(const Isa& isa, std::span<const float> x, float threshold,
                   std::vector<Outlier>& outliers, float* rest) {
  outliers.clear();
  std::ranges::copy(x, rest);
  constexpr int kRun = 64;  // Most runs have no outlier.
  for (int start = 0; start < std::ssize(x); start += kRun) {
    const int end = std::min(start + kRun, static_cast<int>(x.size()));
    if (isa.largest_magnitude(&x[start], end - start) < threshold) continue;
    for (int i = start; i < end; ++i) {
      if (std::abs(x[i]) >= threshold) {
        outliers.push_back({i, ToFloat(ToBf16(x[i]))});
        rest[i] = 0;
      }
    }
  }
}

void AddOutliers(std::span<const Outlier> outliers, const std::byte* panel, float* y) {
  constexpr int kHeaderLines = 2;
  constexpr int kByteOfInput[] = {0, 2, 1, 3};
  float sums[kPanelWidth] = {};
  for (const Outlier& outlier : outliers) {
    int32_t words[kPanelWidth];
    std::memcpy(words, panel + (kHeaderLines + outlier.input / 4) * kLineBytes, kLineBytes);
    const int shift = 8 * kByteOfInput[outlier.input % 4];
    for (int lane = 0; lane < kPanelWidth; ++lane) {
      sums[lane] += outlier.value * static_cast<float>((words[lane] >> shift & 0xFF) - 128);
    }
  }
  float scales[kPanelWidth];
  std::memcpy(scales, panel, kLineBytes);
  for (int lane = 0; lane < kPanelWidth; ++lane) y[lane] += scales[lane] * sums[lane];
}

}  // namespace parley::cpu
