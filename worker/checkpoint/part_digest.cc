#include "worker/checkpoint/part_digest.h"

#define XXH_INLINE_ALL  // The runs are too short to pay for a call each.
#include <xxhash.h>

#include <algorithm>
#include <mutex>
#include <span>

#include "kernels/numeric.h"
#include "kernels/sampling.h"
#include "worker/checkpoint/parallel.h"

namespace parley {
namespace {

constexpr int64_t kRunBytes = 128;
constexpr int64_t kBytesPerTask = 1 << 18;

// A row, or a run of bytes within every row.
struct Place {
  int64_t index = 0;
  bool owned = true;
};

// The places along one axis that `rank` reads. The axis is `length` long, in places of `unit`. A
// row or a byte may hold several values, so a window's ends are worked out as fractions.
std::vector<Place> PlacesOf(const Module& module, int rank, bool of_inputs, int64_t length,
                            int64_t unit) {
  const auto read_by = [&](int reader) {
    const Window window = module.windows.empty() ? module.whole() : module.windows[reader];
    const int64_t total = of_inputs ? module.inputs : module.outputs;
    std::vector<bool> read(CeilDiv(length, unit));
    for (const Span span : of_inputs ? std::vector{window.inputs} : window.outputs) {
      std::fill(read.begin() + span.first * length / total / unit,
                read.begin() + CeilDiv(CeilDiv(span.end * length, total), unit), true);
    }
    return read;
  };
  std::vector<Place> places;
  const std::vector<bool> own = read_by(rank);
  for (int64_t i = 0; i < std::ssize(own); ++i) {
    if (own[i]) places.push_back({i});
  }
  for (int lower = 0; lower < rank; ++lower) {
    const std::vector<bool> theirs = read_by(lower);
    for (Place& place : places) place.owned = place.owned && !theirs[place.index];
  }
  return places;
}

absl::uint128 HashRun(const std::byte* bytes, int64_t size, uint64_t place) {
  // The usual size is a constant, which spares the hash its branches.
  const XXH128_hash_t hash = size == kRunBytes
                                 ? XXH3_128bits_withSeed(bytes, kRunBytes, MixBits(place))
                                 : XXH3_128bits_withSeed(bytes, size, MixBits(place));
  return absl::MakeUint128(hash.high64, hash.low64);
}

}  // namespace

void PartDigest::Add(const Tensor& tensor, MatrixRows layout, const Module& module, int rank) {
  const bool by_input = layout == MatrixRows::kInputs;
  const int64_t all_rows = by_input ? tensor.shape[0] : module.outputs;
  const int64_t row_bytes = std::ssize(tensor.bytes) / all_rows;
  const std::vector<Place> rows = PlacesOf(module, rank, by_input, all_rows, 1);
  const std::vector<Place> runs = PlacesOf(module, rank, !by_input, row_bytes, kRunBytes);
  const uint64_t origin = XXH3_64bits(tensor.name.data(), tensor.name.size());
  std::mutex mutex;
  ForEachRange(std::ssize(rows), CeilDiv(kBytesPerTask, row_bytes),
               [&](int64_t begin, int64_t end) {
                 PartDigest sum;
                 for (const Place& row : std::span(rows).subspan(begin, end - begin)) {
                   for (const Place& run : runs) {
                     const int64_t offset = row.index * row_bytes + run.index * kRunBytes;
                     const int64_t size = std::min(kRunBytes, row_bytes - run.index * kRunBytes);
                     const bool is_owned = row.owned || run.owned;
                     (is_owned ? sum.owned : sum.shared) +=
                         HashRun(&tensor.bytes[offset], size, origin + offset);
                     (is_owned ? sum.owned_bytes : sum.shared_bytes) += size;
                   }
                 }
                 const std::lock_guard lock(mutex);
                 owned += sum.owned;
                 shared += sum.shared;
                 owned_bytes += sum.owned_bytes;
                 shared_bytes += sum.shared_bytes;
               });
}

}  // namespace parley
