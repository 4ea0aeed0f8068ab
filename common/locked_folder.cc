#include "common/locked_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>

#include "common/status.h"

namespace parley {
namespace {

namespace fs = std::filesystem;

constexpr int kAttempts = 8;

// Returns the open folder, or -1. In /tmp, anyone may have made a link of that name.
int Lock(const std::string& path) {
  const int folder = open(path.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
  struct stat facts{};
  if (folder < 0 || (flock(folder, LOCK_EX | LOCK_NB) == 0 && lstat(path.c_str(), &facts) == 0)) {
    return folder;
  }
  close(folder);
  return -1;
}

void RemoveAndUnlock(const std::string& path, int lock) {
  std::error_code ignored;
  fs::remove_all(path, ignored);
  close(lock);
}

void RemoveAbandoned(const std::string& parent, const std::string& prefix, size_t name_size) {
  std::error_code error;
  for (fs::directory_iterator entry(parent, error), end; !error && entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    struct stat facts{};
    if (!name.starts_with(prefix) || name.size() != name_size ||
        lstat(entry->path().c_str(), &facts) != 0 || facts.st_uid != geteuid()) {
      continue;
    }
    if (const int lock = Lock(entry->path()); lock >= 0) RemoveAndUnlock(entry->path(), lock);
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<LockedFolder>> LockedFolder::Create(const std::string& parent,
                                                                   const std::string& prefix) {
  const std::string pattern = prefix + "XXXXXX";
  RemoveAbandoned(parent, prefix, pattern.size());
  // Another process may take ours for abandoned before we have locked it.
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    std::string path = fs::path(parent) / pattern;
    if (mkdtemp(path.data()) == nullptr) break;
    if (const int lock = Lock(path); lock >= 0) {
      return std::unique_ptr<LockedFolder>(new LockedFolder(std::move(path), lock));
    }
  }
  return Error(absl::StatusCode::kFailedPrecondition, "cannot make and lock a folder in %s: %s",
               parent, std::strerror(errno));
}

LockedFolder::~LockedFolder() { RemoveAndUnlock(path_, lock_); }

}  // namespace parley
