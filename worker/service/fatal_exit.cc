#include "worker/service/fatal_exit.h"

#include <cstdlib>
#include <mutex>
#include <utility>

#include "absl/time/clock.h"
#include "common/flags.h"

namespace parley {
namespace {

constexpr absl::Duration kNoticeTime = absl::Seconds(1);

std::mutex mutex;  // The first failure keeps it to the end.
const FailureNotice* notice = nullptr;

}  // namespace

void ExitForFailure(const absl::Status& reason) {
  mutex.lock();
  const int code = ExitCode(reason);
  if (notice != nullptr) {
    notice->announce_(reason);
    absl::SleepFor(kNoticeTime);
  }
  std::_Exit(code);
}

FailureNotice::FailureNotice(std::function<void(const absl::Status&)> announce)
    : announce_(std::move(announce)) {
  const std::lock_guard lock(mutex);
  notice = this;
}

FailureNotice::~FailureNotice() {
  const std::lock_guard lock(mutex);
  notice = nullptr;
}

}  // namespace parley
