#include "cli/health_probe.h"

#include "absl/time/clock.h"
#include "common/rpc_channel.h"
#include "common/rpc_server.h"

namespace parley {
namespace {

constexpr absl::Duration kShortInterval = absl::Milliseconds(20);  // Until it is ready.
constexpr absl::Duration kProbeInterval = absl::Milliseconds(250);

}  // namespace

HealthProbe::HealthProbe(const Address& address)
    : stub_(OpenChannel(address, {.direct = true})), thread_([this] { Run(); }) {}

HealthProbe::~HealthProbe() {
  stop_ = true;
  thread_.join();
  queue_.Shutdown();
}

absl::Duration HealthProbe::failing_for() const { return failures_.load() * kProbeInterval; }

void HealthProbe::Run() {
  while (!stop_) {
    const bool liveness = was_ready_;
    const std::optional<bool> serving = Ask(liveness ? "" : kInferenceService);
    if (!liveness && serving == true) was_ready_ = true;
    failures_ = (liveness ? serving == true : serving.has_value()) ? 0 : failures_ + 1;
    for (auto left = liveness ? kProbeInterval : kShortInterval;
         left > absl::ZeroDuration() && !stop_; left -= kShortInterval) {
      absl::SleepFor(kShortInterval);
    }
  }
}

std::optional<bool> HealthProbe::Ask(const char* service) {
  HealthRequest request;
  request.set_service(service);
  grpc::ClientContext context;
  context.set_wait_for_ready(true);
  const auto call = stub_.PrepareUnaryCall(&context, kHealthCheckMethod, request, &queue_);
  call->StartCall();
  HealthResponse response;
  grpc::Status status;
  call->Finish(&response, &status, this);
  void* tag = nullptr;
  bool ok = false;
  while (queue_.AsyncNext(&tag, &ok, absl::ToChronoTime(absl::Now() + kProbeInterval)) ==
         grpc::CompletionQueue::TIMEOUT) {
    ++failures_;
    if (stop_) context.TryCancel();
  }
  if (!status.ok()) return std::nullopt;
  return response.status() == HealthResponse::SERVING;
}

}  // namespace parley
