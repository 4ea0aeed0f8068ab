// Debian's abseil is built without ThreadSanitizer, which therefore sees none of its locks. These
// functions tell it what an instrumented abseil would, and call the real ones.
//
// They are hidden from the shared libraries. If gRPC's own locks were seen too, they would order
// nearly all threads by chance, and so hide races in Parley.

#include <sanitizer/tsan_interface.h>

#include <condition_variable>
#include <utility>

#include "absl/status/status.h"
#include "absl/synchronization/blocking_counter.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "tests/tsan/real_function.h"

#define HIDDEN __attribute__((visibility("hidden")))
#define REAL(symbol, ...) \
  static const auto real = parley::tsan::RealFunction<__VA_ARGS__>("_ZN" symbol)
#define ABSL "4absl7debian3"

namespace absl {
namespace {

// For a call that gives up the lock while it waits. The sanitizer ignores what happens inside,
// where other threads may evaluate a condition.
class Waiting {
 public:
  explicit Waiting(Mutex* mutex) : mutex_(mutex) {
    __tsan_mutex_pre_unlock(mutex_, 0);
    __tsan_mutex_post_unlock(mutex_, 0);
    __tsan_mutex_pre_lock(mutex_, 0);
  }
  ~Waiting() { __tsan_mutex_post_lock(mutex_, 0, 0); }

 private:
  Mutex* const mutex_;
};

}  // namespace

HIDDEN Mutex::~Mutex() { __tsan_mutex_destroy(this, __tsan_mutex_not_static); }

HIDDEN void Mutex::Lock() {
  REAL(ABSL "5Mutex4LockEv", void(Mutex*));
  __tsan_mutex_pre_lock(this, 0);
  real(this);
  __tsan_mutex_post_lock(this, 0, 0);
}

HIDDEN void Mutex::Unlock() {
  REAL(ABSL "5Mutex6UnlockEv", void(Mutex*));
  __tsan_mutex_pre_unlock(this, 0);
  real(this);
  __tsan_mutex_post_unlock(this, 0);
}

HIDDEN bool Mutex::AwaitWithDeadline(const Condition& condition, Time deadline) {
  REAL(ABSL "5Mutex17AwaitWithDeadlineERKNS0_9ConditionENS0_4TimeE",
       bool(Mutex*, const Condition&, Time));
  if (condition.Eval()) return true;
  const Waiting waiting(this);
  return real(this, condition, deadline);
}

HIDDEN bool Mutex::AwaitWithTimeout(const Condition& condition, Duration timeout) {
  return AwaitWithDeadline(condition, Now() + timeout);
}

HIDDEN void Mutex::Await(const Condition& condition) {
  AwaitWithDeadline(condition, InfiniteFuture());
}

HIDDEN void Mutex::LockWhen(const Condition& condition) {
  Lock();
  Await(condition);
}

HIDDEN void ReleasableMutexLock::Release() { std::exchange(mu_, nullptr)->Unlock(); }

HIDDEN bool CondVar::WaitWithDeadline(Mutex* mutex, Time deadline) {
  REAL(ABSL "7CondVar16WaitWithDeadlineEPNS0_5MutexENS0_4TimeE", bool(CondVar*, Mutex*, Time));
  const Waiting waiting(mutex);
  return real(this, mutex, deadline);
}

HIDDEN bool CondVar::WaitWithTimeout(Mutex* mutex, Duration timeout) {
  return WaitWithDeadline(mutex, Now() + timeout);
}

HIDDEN void CondVar::Wait(Mutex* mutex) { WaitWithDeadline(mutex, InfiniteFuture()); }

// HasBeenNotified is inline, and reads the same flag.
HIDDEN void Notification::Notify() {
  REAL(ABSL "12Notification6NotifyEv", void(Notification*));
  __tsan_release(&notified_yet_);
  real(this);
}

HIDDEN bool Notification::WaitForNotificationWithDeadline(Time deadline) const {
  REAL("K" ABSL "12Notification31WaitForNotificationWithDeadlineENS0_4TimeE",
       bool(const Notification*, Time));
  return real(this, deadline) && HasBeenNotified();
}

HIDDEN bool Notification::WaitForNotificationWithTimeout(Duration timeout) const {
  return WaitForNotificationWithDeadline(Now() + timeout);
}

HIDDEN void Notification::WaitForNotification() const {
  WaitForNotificationWithDeadline(InfiniteFuture());
}

HIDDEN bool BlockingCounter::DecrementCount() {
  REAL(ABSL "15BlockingCounter14DecrementCountEv", bool(BlockingCounter*));
  __tsan_release(&count_);
  return real(this);
}

HIDDEN void BlockingCounter::Wait() {
  REAL(ABSL "15BlockingCounter4WaitEv", void(BlockingCounter*));
  real(this);
  __tsan_acquire(&count_);
}

// Copies of a status share their message, and the last to go frees it.
HIDDEN void Status::UnrefNonInlined(uintptr_t rep) {
  status_internal::StatusRep* shared = RepToPointer(rep);
  if (shared->ref.fetch_sub(1, std::memory_order_acq_rel) == 1) delete shared;
}

}  // namespace absl

// The one lock inside libstdc++, whose calls suppressions.txt has the sanitizer pass over.
void std::condition_variable::wait(std::unique_lock<std::mutex>& lock) {
  pthread_cond_wait(native_handle(), lock.mutex()->native_handle());
}
