#include "gateway/replica_link.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "absl/time/clock.h"
#include "common/health.h"
#include "common/log.h"
#include "common/rpc_server.h"
#include "gateway/feed_reader.h"

namespace parley {
namespace {

// Under a second also because gRPC's callback threads nap for 100 ms after an idle second, on both
// sides, and a request that arrived then would wait.
constexpr absl::Duration kPollInterval = absl::Milliseconds(500);
constexpr std::chrono::seconds kPollTimeout(1);
constexpr absl::Duration kFeedRetryInterval = absl::Seconds(2);

}  // namespace

// Deletes itself when the stream ends.
class ReplicaLink::Watch : public grpc::ClientBidiReactor<HealthRequest, HealthResponse> {
 public:
  Watch(std::shared_ptr<ReplicaLink> link, std::shared_ptr<grpc::ClientContext> context)
      : link_(std::move(link)), context_(std::move(context)) {}

  void Start() {
    context_->set_wait_for_ready(true);
    request_.set_service(kInferenceService);
    HealthStub(link_->channel_)
        .PrepareBidiStreamingCall(context_.get(), kHealthWatchMethod, {}, this);
    StartWriteLast(&request_, {});
    StartRead(&response_);
    StartCall();
  }

  void OnReadDone(bool ok) override {
    if (!ok) return;
    link_->OnHealth(response_.status() == HealthResponse::SERVING);
    StartRead(&response_);
  }

  void OnDone(const grpc::Status& status) override {
    link_->OnWatchEnd(status.error_message());
    delete this;
  }

 private:
  const std::shared_ptr<ReplicaLink> link_;
  const std::shared_ptr<grpc::ClientContext> context_;
  HealthRequest request_;
  HealthResponse response_;
};

ReplicaLink::ReplicaLink(const Address& address, const ChannelOptions& options, const Guard& guard)
    : guard_(guard),
      address_(address.ToString()),
      identity_(StableHash(address_)),
      channel_(OpenChannel(address, options)),
      stub_(channel_),
      report_(std::make_shared<v1::Replica>()) {}

ReplicaLink::~ReplicaLink() {
  if (feed_ != nullptr) feed_->Close();
}

std::shared_ptr<FeedReader> ReplicaLink::feed() const {
  const absl::MutexLock lock(&mu_);
  return feed_;
}

void ReplicaLink::KeepFeedOpen() {
  if (feed_ != nullptr && !feed_->ended()) return;
  if (absl::Now() - feed_opened_ < kFeedRetryInterval) return;
  feed_opened_ = absl::Now();
  feed_ = FeedReader::Open(channel_, guard_.GatewaySecret());
}

v1::ReplicaState ReplicaLink::State() const {
  if (!connected_ || !report_is_current_) return v1::REPLICA_STATE_UNREACHABLE;
  if (report_->state() != v1::REPLICA_STATE_READY || serving_) return report_->state();
  return withdrew_ ? v1::REPLICA_STATE_DRAINING : v1::REPLICA_STATE_LOADING;
}

ReplicaLink::View ReplicaLink::Look() const {
  const absl::MutexLock lock(&mu_);
  return {report_,
          State(),
          {identity_, others_load_ + own_load_, report_->load().max_running_requests()}};
}

v1::Replica ReplicaLink::Describe() const {
  const absl::MutexLock lock(&mu_);
  v1::Replica replica = *report_;
  replica.set_address(address_);
  replica.set_state(State());
  if (replica.state() == v1::REPLICA_STATE_UNREACHABLE) {
    replica.set_detail(lost_reason_);
    replica.clear_ranks();  // Their pids may be other processes' by now.
    replica.clear_load();
  }
  return replica;
}

void ReplicaLink::Refresh() {
  std::shared_ptr<grpc::ClientContext> new_watch;
  bool poll = false;
  {
    const absl::MutexLock lock(&mu_);
    if (retired_) return;
    if (watch_ == nullptr) new_watch = watch_ = std::make_shared<grpc::ClientContext>();
    const bool behind = serving_ && !refuses_us_ && State() != v1::REPLICA_STATE_READY;
    poll = behind || absl::Now() - last_poll_ >= kPollInterval;
  }
  if (new_watch != nullptr) (new Watch(shared_from_this(), new_watch))->Start();
  if (poll) Poll();
}

void ReplicaLink::Poll(std::function<void()> done) {
  int64_t poll = 0;
  {
    const absl::MutexLock lock(&mu_);
    if (connected_) poll = ++polls_sent_;
    last_poll_ = absl::Now();
  }
  if (poll == 0) {
    if (done) done();
    return;
  }
  struct Exchange {
    grpc::ClientContext context;
    v1::GetStatusRequest request;
    v1::GetStatusResponse response;
  };
  const auto exchange = std::make_shared<Exchange>();
  exchange->context.set_deadline(std::chrono::system_clock::now() + kPollTimeout);
  AddBearerToken(exchange->context, guard_.GatewaySecret());
  // A poll that fails changes nothing: a busy replica may be slow, and pings find a frozen one.
  auto on_answer = [self = shared_from_this(), exchange, poll, load = own_load_.load(),
                    done = std::move(done)](const grpc::Status& status) {
    if (status.ok() && exchange->response.replicas_size() == 1) {
      self->OnReport(poll, load, std::move(*exchange->response.mutable_replicas(0)));
    } else if (status.error_code() == grpc::UNAUTHENTICATED) {
      self->OnRefusal(status.error_message());
    }
    if (done) done();
  };
  stub_.async()->GetStatus(&exchange->context, &exchange->request, &exchange->response,
                           std::move(on_answer));
}

void ReplicaLink::OnReport(int64_t poll, int own_load_before, v1::Replica report) {
  const absl::MutexLock lock(&mu_);
  if (poll <= stale_through_) return;
  stale_through_ = poll;
  const int load = report.load().running_requests() + report.load().queued_requests();
  others_load_ = std::max(0, load - std::max<int>(own_load_before, own_load_));
  report_ = std::make_shared<v1::Replica>(std::move(report));
  report_is_current_ = true;
  refuses_us_ = false;
  KeepFeedOpen();
}

void ReplicaLink::OnRefusal(const std::string& reason) {
  MarkLost(reason);
  const absl::MutexLock lock(&mu_);
  if (!std::exchange(refuses_us_, true)) {
    Log(Severity::kError, "replica %s refuses this gateway: %s", address_, reason);
  }
}

void ReplicaLink::OnHealth(bool serving) {
  {
    const absl::MutexLock lock(&mu_);
    withdrew_ = !serving && connected_ && (serving_ || withdrew_);
    serving_ = serving;
    connected_ = true;
  }
  Poll();
}

void ReplicaLink::OnWatchEnd(const std::string& reason) {
  {
    const absl::MutexLock lock(&mu_);
    if (connected_ && !retired_ && !withdrew_) {
      Log(Severity::kWarning, "lost replica %s: %s", address_, reason);
    }
    watch_ = nullptr;
    connected_ = false;
    serving_ = false;
  }
  MarkLost(reason);
}

void ReplicaLink::MarkLost(const std::string& reason) {
  const absl::MutexLock lock(&mu_);
  report_is_current_ = false;
  stale_through_ = polls_sent_;
  lost_reason_ = reason;
}

bool ReplicaLink::Withdrew() const {
  const absl::MutexLock lock(&mu_);
  return withdrew_;
}

void ReplicaLink::Retire() {
  std::shared_ptr<grpc::ClientContext> watch;
  {
    const absl::MutexLock lock(&mu_);
    retired_ = true;
    watch = watch_;
  }
  if (watch != nullptr) watch->TryCancel();
}

}  // namespace parley
