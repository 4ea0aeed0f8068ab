#include "worker/checkpoint/digest.h"

#include <xxhash.h>

#include <vector>

#include "absl/strings/str_format.h"
#include "kernels/numeric.h"
#include "worker/checkpoint/parallel.h"

namespace parley {

void Digest::Add(std::span<const std::byte> bytes) {
  constexpr int64_t kPieceBytes = 1 << 20;
  std::vector<XXH128_hash_t> hashes(CeilDiv<int64_t>(std::ssize(bytes), kPieceBytes) + 1);
  ForEachRange(std::ssize(bytes), kPieceBytes, [&](int64_t begin, int64_t end) {
    hashes[begin / kPieceBytes] = XXH3_128bits(bytes.data() + begin, end - begin);
  });
  hashes.back() = {low_, high_};
  const XXH128_hash_t all = XXH3_128bits(hashes.data(), hashes.size() * sizeof(hashes[0]));
  low_ = all.low64;
  high_ = all.high64;
}

std::string Digest::Hex() const { return absl::StrFormat("%016x%016x", high_, low_); }

}  // namespace parley
