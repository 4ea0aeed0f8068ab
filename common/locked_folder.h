#pragma once

#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"

namespace parley {

// A new folder that is closed to other users, and is removed with this object. If the process is
// killed first, the next one to make a folder of the same kind removes it.
class LockedFolder {
 public:
  // Its name is `prefix` and six random characters.
  static absl::StatusOr<std::unique_ptr<LockedFolder>> Create(const std::string& parent,
                                                              const std::string& prefix);

  LockedFolder(const LockedFolder&) = delete;
  LockedFolder& operator=(const LockedFolder&) = delete;
  ~LockedFolder();

  const std::string& path() const { return path_; }

 private:
  LockedFolder(std::string path, int lock) : path_(std::move(path)), lock_(lock) {}

  const std::string path_;
  const int lock_;  // The open folder. Its flock tells other processes that we live.
};

}  // namespace parley
