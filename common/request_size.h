#pragma once

#include <cstdint>

#include "common/status.h"

namespace parley {

// What a request holds, counted before it is parsed. An entry of two bytes takes a hundred once it
// is an object, so a limit on bytes alone would let one request take gigabytes.
struct RequestSize {
  static constexpr int64_t kMaxEntries = 1 << 19;
  static constexpr int64_t kMaxNumbers = 1 << 23;
  // No well-formed request of this many bytes can pass either limit.
  static constexpr int64_t kSafeBytes = 2 * kMaxEntries;

  absl::Status Check() const {
    if (entries > kMaxEntries) {
      return InvalidArgument(
          "the request passes the limit of %d messages, strings and other entries", kMaxEntries);
    }
    if (numbers > kMaxNumbers) {
      return Error(absl::StatusCode::kOutOfRange,
                   "the request passes the limit of %d token ids and other numbers", kMaxNumbers);
    }
    return absl::OkStatus();
  }

  int64_t entries = 0;
  int64_t numbers = 0;
};

}  // namespace parley
