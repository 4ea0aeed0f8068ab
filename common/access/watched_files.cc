#include "common/access/watched_files.h"

#include <atomic>
#include <utility>

#include "common/log.h"
#include "common/status.h"
#include "common/text_file.h"

namespace parley {
namespace {

constexpr absl::Duration kLookInterval = absl::Milliseconds(400);

std::atomic<int> failing_watches = 0;

}  // namespace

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
