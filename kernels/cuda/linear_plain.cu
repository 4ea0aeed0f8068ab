#include "kernels/cuda/linear_kernel.cuh"

namespace parley::cuda {

cudaError_t LaunchPlainLinear(const LinearArgs& args, const Step& step) {
  using enum WeightFormat;
  if (args.outliers.entries) return LaunchFormat<Int8WithOutliers>(args, step);
  if (args.weights.format == kFp8) return LaunchFormat<PlainFormat<kFp8>>(args, step);
  if (args.weights.format == kInt8) return LaunchFormat<PlainFormat<kInt8>>(args, step);
  return LaunchFormat<PlainFormat<kBf16>>(args, step);
}

}  // namespace parley::cuda
