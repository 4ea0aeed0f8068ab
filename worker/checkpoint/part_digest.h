#pragma once

#include <cstdint>

#include "absl/numeric/int128.h"
#include "worker/checkpoint/module.h"
#include "worker/checkpoint/tensor.h"

namespace parley {

// What a stored matrix's rows stand for.
enum class MatrixRows { kOutputs, kInputs };

// A hash of what one rank reads of the matrices. It is a sum over short runs of bytes, so the
// `owned` parts of all ranks add up to the same value however many ranks there are.
struct PartDigest {
  void Add(const Tensor& tensor, MatrixRows layout, const Module& module, int rank);
  bool operator==(const PartDigest&) const = default;

  absl::uint128 owned = 0;   // Of the runs that no lower rank reads.
  absl::uint128 shared = 0;  // Of the others.
  int64_t owned_bytes = 0;
  int64_t shared_bytes = 0;
};

}  // namespace parley
