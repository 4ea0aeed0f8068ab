#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace parley {

// A running 128-bit hash that tells models apart. It is not proof against a forger.
class Digest {
 public:
  // Large inputs are hashed in parallel; the result does not depend on the number of threads.
  void Add(std::span<const std::byte> bytes);
  void Add(std::string_view text) { Add(std::as_bytes(std::span(text))); }

  std::string Hex() const;

 private:
  uint64_t low_ = 0;
  uint64_t high_ = 0;
};

}  // namespace parley
