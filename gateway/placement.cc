#include "gateway/placement.h"

#include <xxhash.h>

#include <algorithm>
#include <tuple>

#include "common/session_id.h"

namespace parley {
namespace {

// About 64 tokens, which cost no more to compute than to wait for.
constexpr size_t kShortestUsefulPrefixBytes = 256;

bool Accepts(Affinity affinity, const Candidate& candidate, int least_load) {
  const bool has_slot = candidate.load < candidate.slots;
  switch (affinity) {
    case Affinity::kAlways:
      return true;
    case Affinity::kUntilFull:
      return has_slot;
    case Affinity::kWhileEven:
      return candidate.load == least_load ||
             (has_slot && candidate.load <= least_load + least_load / 4 + 2);
    case Affinity::kTieBreaker:
      return candidate.load == least_load;
  }
  return true;
}

}  // namespace

uint64_t StableHash(std::string_view bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

Placement PlaceSession(std::string_view session_id, Affinity affinity) {
  return {StableHash(RootSessionId(session_id)), affinity};
}

Placement PlacePrefix(std::string_view prefix) {
  return {StableHash(prefix.substr(0, kPrefixBytes)), prefix.size() < kShortestUsefulPrefixBytes
                                                          ? Affinity::kTieBreaker
                                                          : Affinity::kWhileEven};
}

size_t Choose(const Placement& placement, std::span<const Candidate> candidates) {
  const int least_load = std::ranges::min_element(candidates, {}, &Candidate::load)->load;
  // Where all are full, the hash alone decides: the request queues beside its KV.
  const auto rank = [&](const Candidate& candidate) {
    return std::tuple(
        Accepts(placement.affinity, candidate, least_load),
        XXH3_64bits_withSeed(&placement.key, sizeof placement.key, candidate.identity));
  };
  return std::ranges::max_element(candidates, {}, rank) - candidates.begin();
}

}  // namespace parley
