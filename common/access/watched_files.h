#pragma once

#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/notification.h"

namespace parley {

// Files that are read again when they change. It compares contents, so it does not matter whether
// they are rewritten, renamed over, or swapped behind a symbolic link as Kubernetes does.
class WatchedFiles {
 public:
  // One for each path. An empty path gives an empty text.
  using Texts = std::vector<std::string>;
  // If it fails, it must leave what it had in force.
  using Apply = std::function<absl::Status(const Texts&)>;

  // Calls `apply` now, and from a thread of its own after each change. `what` is for the log.
  static absl::StatusOr<std::unique_ptr<WatchedFiles>> Start(std::string what,
                                                             std::vector<std::string> paths,
                                                             Apply apply);
  ~WatchedFiles();

  // How many of this process's watches are on old contents, because the new ones were refused.
  static int Failing();

 private:
  WatchedFiles(std::string what, std::vector<std::string> paths, Apply apply);

  absl::StatusOr<Texts> Read() const;
  void Watch(absl::StatusOr<Texts> handled);

  const std::string what_;
  const std::vector<std::string> paths_;
  const Apply apply_;
  absl::Notification stop_;
  std::thread thread_;
};

}  // namespace parley
