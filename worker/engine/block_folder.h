#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "common/locked_folder.h"

namespace parley {

// KV pages as files, in a folder that belongs to this process, is closed to other users, and is
// removed with this object. Any thread may use it.
class BlockFolder {
 public:
  // Makes the folder inside `parent`, and removes those that dead processes left there.
  static absl::StatusOr<std::unique_ptr<BlockFolder>> Create(const std::string& parent,
                                                             std::string fingerprint);
  // What a block's file holds besides its page.
  int64_t overhead_bytes() const { return fingerprint_.size() + sizeof(uint64_t); }

  // An id names one content for good.
  absl::Status Write(int64_t id, std::span<const std::byte> page) const;
  // Fails unless the file holds this replica's fingerprint, and this block's bytes and checksum.
  absl::Status Read(int64_t id, std::span<std::byte> page) const;
  absl::Status Remove(int64_t id) const;

 private:
  BlockFolder(std::unique_ptr<LockedFolder> folder, std::string fingerprint)
      : folder_(std::move(folder)), fingerprint_(std::move(fingerprint)) {}
  std::string BlockPath(int64_t id) const;

  const std::unique_ptr<LockedFolder> folder_;
  const std::string fingerprint_;
};

}  // namespace parley
