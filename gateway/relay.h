#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "common/rpc_server.h"
#include "common/served_call.h"
#include "gateway/fleet.h"

namespace parley {

// What every relayed call shares.
struct RelayEnvironment {
  Fleet* fleet;
  CallGate* gate;
  const Guard* guard;
  // How long a call that lost its replica waits for another.
  absl::Duration failover_timeout;
};

// How one call is relayed.
struct RelayPlan {
  Route route;
  // Set where the model may have to be looked up: the session that has it.
  std::string model_of_session;
  bool generates = false;  // It counts towards a replica's load.
  enum class NotFound {
    kFinal,
    kAskOthers,     // Only one replica may know what is asked for.
    kFineOnRepeat,  // A delete: an attempt whose answer was lost may have done it.
  } not_found = NotFound::kFinal;
};

// One client call, and its attempts on replicas: picks one, and moves on when it is full, declines
// or dies. Steps run one after another, never at once; only Cancel may come from another thread.
class Relay {
 public:
  virtual ~Relay() = default;

  void Start();

 protected:
  Relay(const RelayEnvironment& environment, grpc::CallbackServerContext* client, RelayPlan plan,
        CallNames names);

  ServedCall& call() { return call_; }
  const ReplicaLink& link() const { return *target_.link; }  // Of this attempt.

  // Starts an attempt, which must end in one call of OnAttemptEnd.
  virtual void Send(v1::Inference::Stub& stub, grpc::ClientContext* context) = 0;
  // Ends the client's call. The relay may be deleted before this returns.
  virtual void Reply(const grpc::Status& status) = 0;

  void OnAttemptEnd(const grpc::Status& status);
  // The client has gone.
  void Cancel();

  // From now on, only a replica with the weights and the adapter of this attempt's will do.
  // Names them in `resume`.
  void KeepToTheseWeights(v1::Resume& resume);

 private:
  void Dispatch();
  void OnNoReplica(const absl::Status& reason);
  // Returns the status to end the call with, or nothing for another attempt.
  std::optional<absl::Status> Judge(const absl::Status& status);
  absl::Status CheckStillWanted() ABSL_LOCKS_EXCLUDED(mu_);
  void End(const absl::Status& status);

  const RelayEnvironment environment_;
  grpc::CallbackServerContext* const client_;
  RelayPlan plan_;
  ServedCall call_;
  CallGate::Pass pass_;

  bool looking_up_ = false;
  v1::Session looked_up_;

  Fleet::Target target_;
  std::vector<std::shared_ptr<ReplicaLink>> refused_by_;
  absl::Status last_refusal_;
  int failures_ = 0;  // Attempts that ended UNAVAILABLE.
  int deaths_ = 0;    // Those of them where the replica went without warning.
  absl::Time wait_until_ = absl::InfinitePast();

  absl::Mutex mu_;
  bool cancelled_ ABSL_GUARDED_BY(mu_) = false;
  std::shared_ptr<grpc::ClientContext> attempt_ ABSL_GUARDED_BY(mu_);
};

}  // namespace parley
