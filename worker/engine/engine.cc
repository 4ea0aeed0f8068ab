#include "worker/engine/engine.h"

#include <algorithm>
#include <array>
#include <functional>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "common/log.h"
#include "common/status.h"
#include "worker/engine/mask_maker.h"
#include "worker/engine/offloader.h"
#include "worker/engine/prefix_cache.h"
#include "worker/engine/scheduler.h"
#include "worker/engine/speculation/speculator.h"
#include "worker/engine/step_timer.h"

namespace parley {
namespace {

// How often it looks for finished copies when it has no step to wait for.
constexpr absl::Duration kCopyPollInterval = absl::Microseconds(100);
// A CPU's step time grows with every row, and all who are decoding wait for it.
constexpr int kCpuPrefillRowsBesideDecode = 64;
// A step waits for its masks for as long as it takes to run, or for this long if that is more.
constexpr absl::Duration kLeastMaskPatience = absl::Milliseconds(2);

bool PlansAhead(const EngineOptions& options, const Backend& backend) {
  return options.plan_ahead.value_or(backend.Info().type != "cpu");
}

class ThreadedEngine final : public Engine {
 public:
  ThreadedEngine(Backend& backend, const MemoryPlan& plan, EngineOptions options,
                 std::unique_ptr<PrefixCache> cache, std::unique_ptr<Offloader> offloader,
                 std::unique_ptr<Speculator> speculator)
      : backend_(backend),
        options_(std::move(options)),
        max_context_(plan.limits.max_context),
        on_cpu_(backend.Info().type == "cpu"),
        max_in_flight_(PlansAhead(options_, backend) ? 2 : 1),
        masks_(/*spins=*/!on_cpu_),
        cache_(std::move(cache)),
        offloader_(std::move(offloader)),
        speculator_(std::move(speculator)),
        scheduler_(*cache_, *offloader_, plan.limits,
                   on_cpu_ ? kCpuPrefillRowsBesideDecode : plan.limits.rows,
                   on_cpu_ ? nullptr : &fitter_),
        load_(scheduler_.Load()),
        thread_([this] { Run(); }) {}

  ~ThreadedEngine() override {
    Close(absl::UnavailableError("the worker is shutting down"));
    thread_.join();
  }

  absl::StatusOr<GenerationHandle> Submit(GenerationRequest request,
                                          std::shared_ptr<GenerationListener> listener) override {
    RETURN_IF_ERROR(ValidateRequest(request, options_.vocab_size, max_context_));
    auto sequence = std::make_shared<Sequence>(std::move(request), std::move(listener));
    GenerationHandle handle(sequence->cancelled);

    const absl::MutexLock lock(&mutex_);
    RETURN_IF_ERROR(closed_);
    // A request that has only to wait for the next step takes no place in the queue.
    const int places = short_of_pages_ ? load_.running : load_.max_running;
    if (unfinished_ - places >= options_.max_queued) {
      return Error(absl::StatusCode::kResourceExhausted,
                   "the queue is full: %d requests run or wait, and at most %d may wait",
                   unfinished_, options_.max_queued);
    }
    ++unfinished_;
    masks_.Begin(*sequence);
    Post([this, sequence = std::move(sequence)] { scheduler_.Add(sequence); });
    return handle;
  }

  void PurgeCache(std::string owner) override {
    if (owner.empty()) return;
    const absl::MutexLock lock(&mutex_);
    Post([this, owner = std::move(owner)] {
      scheduler_.Purge(owner);
      if (speculator_) speculator_->Purge(owner);
    });
  }

  void ClaimCache(CacheContext context) override {
    // A context that Submit would refuse has no KV.
    if (!ValidateContext(context, options_.vocab_size).ok()) return;
    const absl::MutexLock lock(&mutex_);
    Post([this, context = std::move(context)] { scheduler_.Claim(context); });
  }

  absl::Status Borrow(absl::FunctionRef<absl::Status(Backend&)> use) override {
    Loan loan = {use};
    {
      const absl::MutexLock lock(&mutex_);
      RETURN_IF_ERROR(closed_);
      Post([this, &loan] { loans_.push_back(&loan); });
    }
    loan.ended.WaitForNotification();
    return loan.status;
  }

  EngineLoad Load() const override {
    const absl::MutexLock lock(&mutex_);
    EngineLoad load = load_;
    load.queued = unfinished_ - load.running;
    load.max_queued = options_.max_queued;
    return load;
  }

 private:
  using Command = std::function<void()>;

  struct Loan {
    absl::FunctionRef<absl::Status(Backend&)> use;
    absl::Status status;
    absl::Notification ended;
  };

  void Post(Command command) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!closed_.ok()) return;
    inbox_.push_back(std::move(command));
    wake_.Signal();
  }

  void Close(const absl::Status& reason) {
    const absl::MutexLock lock(&mutex_);
    closed_.Update(reason);
    wake_.Signal();
  }

  void Run() {
    absl::Status failure;
    while (failure.ok() && ReadInbox().ok()) {
      failure = Lend();
      if (failure.ok()) failure = Advance();
    }
    if (!failure.ok()) {
      Log(Severity::kError, "the back end failed: %s", failure.message());
      Close(Error(absl::StatusCode::kUnavailable, "the back end failed: %s", failure.message()));
      if (options_.on_fatal_error) options_.on_fatal_error(failure);
    }
    const absl::Status closed = ReadInbox();
    scheduler_.FailAll(closed);
    EndLoans([&](const Loan&) -> const absl::Status& { return closed; });
    Report();
    while (failure.ok() && in_flight_-- > 0) failure = backend_.Wait().status();
  }

  // Applies what callers have posted, and returns why the engine has closed, if it has.
  absl::Status ReadInbox() {
    absl::Status closed;
    {
      const absl::MutexLock lock(&mutex_);
      commands_.swap(inbox_);
      closed = closed_;
    }
    for (const Command& command : commands_) command();
    commands_.clear();
    return closed;
  }

  absl::Status Lend() {
    if (loans_.empty()) return absl::OkStatus();
    while (in_flight_ > 0) RETURN_IF_ERROR(CommitOldest());
    EndLoans([&](const Loan& loan) { return loan.use(backend_); });
    return absl::OkStatus();
  }

  void EndLoans(absl::FunctionRef<absl::Status(const Loan&)> outcome) {
    for (Loan* loan : std::exchange(loans_, {})) {
      loan->status = outcome(*loan);
      loan->ended.Notify();
    }
  }

  // Launches a step if one can run, and then waits for whatever must happen before the next.
  absl::Status Advance() {
    RETURN_IF_ERROR(offloader_->Collect());
    const size_t slot = (oldest_ + in_flight_) % steps_.size();
    Step& step = steps_[slot];
    const absl::Time start = absl::Now();
    ASSIGN_OR_RETURN(const Speculator::Choice choice, Plan(start, step));
    // Before the launch, because a copy waits for every step launched before it.
    RETURN_IF_ERROR(offloader_->Dispatch());
    Report();

    const bool launches = step.rows() > 0;
    if (launches) {
      RETURN_IF_ERROR(backend_.Launch(step.plan));
      const absl::Time now = absl::Now();
      if (in_flight_++ == 0) oldest_started_ = now;
      timings_[slot] = {.sequences = choice.sequences,
                        .drafted_rows = step.rows() - static_cast<int>(step.parts.size()),
                        .host = now - start - choice.draft_time,
                        .draft_step = choice.draft_time / std::max(choice.draft_steps, 1)};
      if (in_flight_ == 1) RETURN_IF_ERROR(SupplyMasks());
    }
    if (in_flight_ == 0) {
      Sleep();
      return absl::OkStatus();
    }
    if (!launches || in_flight_ == max_in_flight_) RETURN_IF_ERROR(CommitOldest());
    while (choice.waits && in_flight_ > 0) RETURN_IF_ERROR(CommitOldest());
    if (in_flight_ > 0 && !scheduler_.backlogged()) {
      absl::SleepFor(oldest_started_ + timer_.SafeDelay(steps_[oldest_].rows()) - absl::Now());
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Speculator::Choice> Plan(absl::Time now, Step& step) {
    absl::StatusOr<Speculator::Choice> choice = Speculator::Choice();
    scheduler_.Plan(now, step, [&](std::span<Sequence* const> sequences, int spare_rows) {
      if (speculator_) choice = speculator_->Choose(sequences, spare_rows, in_flight_ == 0);
    });
    return choice;
  }

  absl::Status CommitOldest() {
    Step& step = steps_[oldest_];
    StepTiming& timing = timings_[oldest_];
    ASSIGN_OR_RETURN(const std::vector<SampleResult> results, backend_.Wait());
    const absl::Time now = absl::Now();
    timing.device = now - std::exchange(oldest_started_, now);
    timer_.Record(step.rows(), timing.device);
    if (step.rows() == step.parts.size()) fitter_.Record(step.rows(), timing.device);
    oldest_ = (oldest_ + 1) % steps_.size();
    --in_flight_;
    scheduler_.Commit(step, results);
    masks_.Follow(step, MaskPatience(step));
    step.Clear();
    Report();
    timing.host += absl::Now() - now;
    if (timing.sequences > 0) speculator_->Record(timing);
    return in_flight_ > 0 ? SupplyMasks() : absl::OkStatus();
  }

  // For the oldest step, whose inputs are all known by now.
  absl::Status SupplyMasks() {
    return masks_.Supply(steps_[oldest_], MaskPatience(steps_[oldest_]), backend_);
  }

  absl::Duration MaskPatience(const Step& step) const {
    return std::max(timer_.Shortest(step.rows()), kLeastMaskPatience);
  }

  // Publishes the load first, so that whoever hears of an end finds its place in the queue free.
  void Report() {
    const std::vector<Scheduler::SequencePtr> finished = scheduler_.TakeFinished();
    {
      const absl::MutexLock lock(&mutex_);
      load_ = scheduler_.Load();
      short_of_pages_ = scheduler_.short_of_pages();
      unfinished_ -= static_cast<int>(finished.size());
    }
    for (const Scheduler::SequencePtr& sequence : finished) {
      if (speculator_) speculator_->Forget(*sequence);
      std::exchange(sequence->listener, nullptr)->OnFinish(std::move(sequence->result));
    }
  }

  void Sleep() {
    const bool polls = !scheduler_.idle() || offloader_->busy();
    const absl::MutexLock lock(&mutex_);
    if (!inbox_.empty() || !closed_.ok()) return;
    wake_.WaitWithTimeout(&mutex_, polls ? kCopyPollInterval : absl::InfiniteDuration());
  }

  Backend& backend_;
  const EngineOptions options_;
  const int max_context_;
  const bool on_cpu_;
  const int max_in_flight_;
  MaskMaker masks_;

  // The engine's thread alone uses these.
  const std::unique_ptr<PrefixCache> cache_;
  const std::unique_ptr<Offloader> offloader_;
  const std::unique_ptr<Speculator> speculator_;  // Null without speculation.
  TileFitter fitter_;
  Scheduler scheduler_;
  std::array<Step, 2> steps_;
  std::array<StepTiming, 2> timings_;
  size_t oldest_ = 0;
  int in_flight_ = 0;
  absl::Time oldest_started_;
  StepTimer timer_;
  std::vector<Command> commands_;
  std::vector<Loan*> loans_;

  mutable absl::Mutex mutex_;
  absl::CondVar wake_;
  std::vector<Command> inbox_ ABSL_GUARDED_BY(mutex_);
  absl::Status closed_ ABSL_GUARDED_BY(mutex_);
  EngineLoad load_ ABSL_GUARDED_BY(mutex_);
  bool short_of_pages_ ABSL_GUARDED_BY(mutex_) = false;
  int unfinished_ ABSL_GUARDED_BY(mutex_) = 0;

  std::thread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Engine>> Engine::Start(Backend& backend, const MemoryPlan& plan,
                                                      EngineOptions options) {
  PARLEY_CHECK(options.vocab_size > 0);
  PARLEY_CHECK(int64_t{plan.num_pages} * kPageTokens >= plan.limits.max_context);
  if (options.max_queued < 0) {
    return InvalidArgument("--max-queued is %d; it must be at least 0", options.max_queued);
  }
  auto cache = std::make_unique<PrefixCache>(plan.num_pages);
  ASSIGN_OR_RETURN(std::unique_ptr<Offloader> offloader,
                   Offloader::Create(backend, *cache, plan, options.tiers));
  std::unique_ptr<Speculator> speculator;
  if (options.speculation != Speculation::kOff) {
    ASSIGN_OR_RETURN(speculator,
                     Speculator::Create(options, backend.Info(), PlansAhead(options, backend)));
  }
  return std::make_unique<ThreadedEngine>(backend, plan, std::move(options), std::move(cache),
                                          std::move(offloader), std::move(speculator));
}

}  // namespace parley
