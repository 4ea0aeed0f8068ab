#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"

namespace parley {

// A regular file, mapped read-only.
class MappedFile {
 public:
  // NOT_FOUND if there is no such file.
  static absl::StatusOr<std::shared_ptr<const MappedFile>> Open(const std::filesystem::path& path);

  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::span<const std::byte> bytes() const { return bytes_; }
  std::string_view text() const {
    return {reinterpret_cast<const char*>(bytes_.data()), bytes_.size()};
  }

  // On one machine, the same for all who have opened this version of this very file.
  const std::string& identity() const { return identity_; }

  // Takes `range` out of the process's resident memory. It stays readable. Does nothing to a
  // range outside the file.
  void Release(std::span<const std::byte> range) const;

 private:
  MappedFile(std::span<const std::byte> bytes, std::string identity)
      : bytes_(bytes), identity_(std::move(identity)) {}

  std::span<const std::byte> bytes_;
  std::string identity_;
};

}  // namespace parley
