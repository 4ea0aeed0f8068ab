#include "gateway/relay.h"

#include <chrono>
#include <utility>

#include "absl/time/clock.h"
#include "common/rpc_status.h"
#include "common/status.h"

namespace parley {
namespace {

// A request that kills its worker gets no further than this many.
constexpr int kMaxFailures = 3;

// The codes that gRPC gives a call whose connection or server went away.
bool IsTransportLoss(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsCancelled(status) || absl::IsUnknown(status) ||
         absl::IsInternal(status);
}

}  // namespace

Relay::Relay(const RelayEnvironment& environment, grpc::CallbackServerContext* client,
             RelayPlan plan, CallNames names)
    : environment_(environment),
      client_(client),
      plan_(std::move(plan)),
      call_(*environment.guard, *client, std::move(names)) {}

void Relay::Start() {
  if (!call_.verdict().ok()) return End(call_.verdict());
  absl::StatusOr<CallGate::Pass> pass = environment_.gate->Enter();
  if (pass.ok()) {
    pass_ = *std::move(pass);
  } else if (!plan_.route.during_drain) {
    return End(pass.status());
  }
  const bool needs_adapter = plan_.generates && plan_.route.adapter.empty();
  looking_up_ = !plan_.model_of_session.empty() && (plan_.route.model.empty() || needs_adapter) &&
                !environment_.fleet->ServesOneModel();
  Dispatch();
}

void Relay::Dispatch() {
  const auto attempt = std::make_shared<grpc::ClientContext>();
  attempt->set_deadline(client_->raw_deadline());
  call_.PassOn(*attempt);
  {
    // Published before the check, so that a cancel is either seen here or reaches the attempt.
    const absl::MutexLock lock(&mu_);
    attempt_ = attempt;
  }
  if (const absl::Status wanted = CheckStillWanted(); !wanted.ok()) return End(wanted);

  Route route = plan_.route;
  if (looking_up_)
    route = {.model_rule = Route::ModelRule::kPreferred,
             .needs_store = true,
             .placement = {route.placement.key}};
  absl::StatusOr<Fleet::Target> target = environment_.fleet->Pick(route, refused_by_);
  if (!target.ok()) return OnNoReplica(target.status());
  target_ = *std::move(target);
  call_.NoteReplica(target_.report->model(), target_.link->address());
  // The attempt may end, and this relay with it, before the call that starts it returns.
  const std::shared_ptr<ReplicaLink> link = target_.link;

  if (looking_up_) {
    v1::GetSessionRequest request;
    request.set_session_id(plan_.model_of_session);
    request.set_summary_only(true);
    link->stub().async()->GetSession(attempt.get(), &request, &looked_up_,
                                     [this](const grpc::Status& status) { OnAttemptEnd(status); });
    return;
  }
  // Later attempts must not stray to a model that has appeared since.
  if (route.model_rule == Route::ModelRule::kRequired) plan_.route.model = target_.report->model();
  if (plan_.generates) link->AddLoad(1);
  Send(link->stub(), attempt.get());
}

void Relay::OnNoReplica(const absl::Status& reason) {
  if (absl::IsUnavailable(reason) && absl::Now() < wait_until_) {
    refused_by_.clear();
    environment_.fleet->Defer([this] { Dispatch(); });
  } else if (refused_by_.empty()) {
    End(reason);
  } else {
    End(last_refusal_);
  }
}

void Relay::OnAttemptEnd(const grpc::Status& attempt_status) {
  if (plan_.generates && !looking_up_) target_.link->AddLoad(-1);
  if (attempt_status.ok() && looking_up_) {
    looking_up_ = false;
    if (plan_.route.model.empty()) plan_.route.model = looked_up_.model();
    if (plan_.generates && plan_.route.adapter.empty()) plan_.route.adapter = looked_up_.adapter();
    refused_by_.clear();
  } else if (const std::optional<absl::Status> outcome = Judge(FromGrpc(attempt_status))) {
    return End(*outcome);
  }
  Dispatch();
}

std::optional<absl::Status> Relay::Judge(const absl::Status& status) {
  if (status.ok()) return status;
  if (absl::Status wanted = CheckStillWanted(); !wanted.ok()) return wanted;
  bool answered = false;
  bool crashed = false;
  {
    const absl::MutexLock lock(&mu_);
    answered = ServerAnswered(*attempt_);
    crashed = ServerCrashed(*attempt_);
  }

  if (!answered || crashed) {
    if (!IsTransportLoss(status)) return status;  // Such as a message past the size limit.
    call_.NoteFailover();
    if (crashed || !target_.link->Withdrew()) ++deaths_;
    target_.link->MarkLost(std::string(status.message()));
    if (deaths_ == kMaxFailures) {
      return Error(absl::StatusCode::kInternal,
                   "%d workers died under this request, so it will not be sent to another",
                   deaths_);
    }
    if (++failures_ == kMaxFailures) {
      return Error(absl::StatusCode::kUnavailable, "%d replicas in a row dropped this request",
                   failures_);
    }
    wait_until_ = absl::Now() + environment_.failover_timeout;
    return std::nullopt;
  }

  // It is the gateway's secret that was refused, and not the client's token.
  if (absl::IsUnauthenticated(status)) {
    target_.link->MarkLost(std::string(status.message()));
    return Judge(absl::UnavailableError(status.message()));
  }
  if (absl::IsNotFound(status) && !looking_up_) {
    if (plan_.not_found == RelayPlan::NotFound::kFineOnRepeat && failures_ > 0) {
      return absl::OkStatus();
    }
    if (plan_.not_found != RelayPlan::NotFound::kAskOthers) return status;
    wait_until_ = absl::InfinitePast();  // A replica that starts again will not know either.
  } else if (absl::IsUnavailable(status)) {
    if (++failures_ == kMaxFailures) return status;
  } else if (!absl::IsResourceExhausted(status)) {
    return status;
  }
  refused_by_.push_back(target_.link);
  // "Not found" is no answer while a replica that might have known could not say.
  if (last_refusal_.ok() || !absl::IsNotFound(status)) last_refusal_ = status;
  return std::nullopt;
}

void Relay::KeepToTheseWeights(v1::Resume& resume) {
  Route& route = plan_.route;
  route.model_fingerprint = target_.report->model_fingerprint();
  resume.set_model_fingerprint(route.model_fingerprint);
  // A session that was not looked up may have any of the adapters.
  const bool any =
      route.adapter.empty() && !plan_.model_of_session.empty() && looked_up_.model().empty();
  for (const v1::Adapter& adapter : target_.report->adapters()) {
    if (adapter.disabled() || (!any && adapter.name() != route.adapter)) continue;
    route.adapter_fingerprints[adapter.name()] = adapter.fingerprint();
    (*resume.mutable_adapter_fingerprints())[adapter.name()] = adapter.fingerprint();
  }
}

absl::Status Relay::CheckStillWanted() {
  if (std::chrono::system_clock::now() >= client_->deadline()) {
    return absl::DeadlineExceededError("the deadline has passed");
  }
  const absl::MutexLock lock(&mu_);
  return cancelled_ ? absl::CancelledError("the call was cancelled") : absl::OkStatus();
}

void Relay::Cancel() {
  std::shared_ptr<grpc::ClientContext> attempt;
  {
    const absl::MutexLock lock(&mu_);
    cancelled_ = true;
    attempt = attempt_;
  }
  if (attempt != nullptr) attempt->TryCancel();
}

void Relay::End(const absl::Status& status) {
  call_.End(status);
  Reply(ToGrpc(client_, status));
}

}  // namespace parley
