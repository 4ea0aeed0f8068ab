#include "common/access/watched_files.h"

#include <atomic>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <utility>

#include "common/log.h"
#include "common/status.h"
#include "common/unicode.h"

namespace parley {
namespace {

constexpr uintmax_t kMaxFileBytes = 16 << 20;
constexpr absl::Duration kLookInterval = absl::Milliseconds(400);

std::atomic<int> failing_watches = 0;

}  // namespace

absl::StatusOr<std::string> ReadSettingsFile(const std::string& path) {
  std::error_code error;
  const auto status = std::filesystem::status(path, error);
  if (error) return InvalidArgument("cannot read %s: %s", path, error.message());
  // A pipe would be empty the second time.
  if (!std::filesystem::is_regular_file(status)) {
    return InvalidArgument("%s is not a regular file", path);
  }
  if (const uintmax_t size = std::filesystem::file_size(path, error);
      !error && size > kMaxFileBytes) {
    return InvalidArgument("%s has %d bytes; the most is %d", path, size, kMaxFileBytes);
  }
  std::ifstream file(path, std::ios::binary);
  if (!file) return InvalidArgument("cannot read %s: %s", path, std::strerror(errno));
  std::ostringstream contents;
  contents << file.rdbuf();
  const std::string text = std::move(contents).str();
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    return InvalidArgument("%s is UTF-16; save it as UTF-8", path);
  }
  return std::string(WithoutByteOrderMark(text));
}

WatchedFiles::WatchedFiles(std::string what, std::vector<std::string> paths, Apply apply)
    : what_(std::move(what)), paths_(std::move(paths)), apply_(std::move(apply)) {}

absl::StatusOr<std::unique_ptr<WatchedFiles>> WatchedFiles::Start(std::string what,
                                                                  std::vector<std::string> paths,
                                                                  Apply apply) {
  std::unique_ptr<WatchedFiles> files(
      new WatchedFiles(std::move(what), std::move(paths), std::move(apply)));
  absl::StatusOr<Texts> texts = files->Read();
  RETURN_IF_ERROR(WithContext(texts.ok() ? files->apply_(*texts) : texts.status(), files->what_));
  files->thread_ = std::thread(&WatchedFiles::Watch, files.get(), std::move(texts));
  return files;
}

WatchedFiles::~WatchedFiles() {
  stop_.Notify();
  if (thread_.joinable()) thread_.join();
}

int WatchedFiles::Failing() { return failing_watches; }

absl::StatusOr<WatchedFiles::Texts> WatchedFiles::Read() const {
  Texts texts(paths_.size());
  for (size_t i = 0; i < paths_.size(); ++i) {
    if (paths_[i].empty()) continue;
    ASSIGN_OR_RETURN(texts[i], ReadSettingsFile(paths_[i]));
  }
  return texts;
}

void WatchedFiles::Watch(absl::StatusOr<Texts> handled) {
  absl::StatusOr<Texts> seen = handled;
  bool failing = false;
  while (!stop_.WaitForNotificationWithTimeout(kLookInterval)) {
    // A change counts when two looks agree, so that a file is not taken half written.
    const absl::StatusOr<Texts> before = std::exchange(seen, Read());
    if (seen != before || seen == handled) continue;
    handled = seen;
    const absl::Status status = seen.ok() ? apply_(*seen) : seen.status();
    failing_watches += int{!status.ok()} - int{failing};
    failing = !status.ok();
    if (failing) {
      Log(Severity::kError, "%s: %s; what was read before stays in force", what_, status.message());
    } else {
      Log(Severity::kInfo, "%s: reloaded", what_);
    }
  }
  failing_watches -= int{failing};
}

}  // namespace parley
