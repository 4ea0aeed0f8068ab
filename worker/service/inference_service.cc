#include "worker/service/inference_service.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "common/rpc_status.h"
#include "common/screened_service.h"
#include "common/served_call.h"
#include "common/status.h"
#include "common/telemetry/replica_metrics.h"
#include "kernels/host.h"
#include "parley/v1/inference.grpc.pb.h"
#include "worker/feed/feed_service.h"
#include "worker/service/handlers.h"
#include "worker/service/responses.h"

namespace parley {
namespace {

using RpcContext = grpc::CallbackServerContext;

// Calls that may wait for a thread, before they reach the engine's own queue.
constexpr int kMaxBacklog = 4096;

struct Arrival {
  const Guard& guard;
  RpcContext* context;
  CallNames names;
};

// The replies in progress. Thread-safe.
class OpenStreams {
 public:
  void Add(ReplyStream* stream) {
    const absl::MutexLock lock(&mu_);
    streams_.insert(stream);
  }
  void Remove(ReplyStream* stream) {
    const absl::MutexLock lock(&mu_);
    streams_.erase(stream);
  }
  void FailAll(const absl::Status& status) {
    const absl::MutexLock lock(&mu_);
    for (ReplyStream* stream : streams_) stream->Fail(status);
  }

 private:
  absl::Mutex mu_;
  absl::flat_hash_set<ReplyStream*> streams_ ABSL_GUARDED_BY(mu_);
};

// Deletes itself when gRPC is done with it.
template <typename Reactor>
class Call : public Reactor {
 public:
  explicit Call(Arrival arrival)
      : context_(arrival.context), served_(arrival.guard, *context_, std::move(arrival.names)) {}

  ServedCall& served() { return served_; }
  Caller caller() const {
    const auto deadline = context_->deadline();
    return {.tenant = served_.tenant(),
            .deadline = deadline == std::chrono::system_clock::time_point::max()
                            ? absl::InfiniteFuture()
                            : absl::FromChrono(deadline)};
  }
  void Hold(CallGate::Pass pass) { pass_ = std::move(pass); }
  void End(const absl::Status& status) {
    served_.End(status);
    this->Finish(ToGrpc(context_, status));
  }
  void OnDone() override { delete this; }

 private:
  RpcContext* const context_;
  ServedCall served_;
  CallGate::Pass pass_;
};

using UnaryCall = Call<grpc::ServerUnaryReactor>;

// Exactly one of these is pending until the call ends: Run, a wake from the stream, or a write.
// Only the pending one may end it, so none finds the call deleted.
template <typename Reactor>
class GenerateCall : public Call<Reactor> {
 public:
  GenerateCall(Arrival arrival, ReplyStream::Delivery delivery, OpenStreams& open,
               Executor& writers)
      : Call<Reactor>(std::move(arrival)),
        open_(open),
        stream_(std::make_shared<ReplyStream>(
            delivery, [this, &writers] { writers.Post([this] { Pump(); }); },
            [this] { this->served().NoteTokens(1); })) {
    open_.Add(stream_.get());
  }
  ~GenerateCall() override { open_.Remove(stream_.get()); }

  void Run(Handlers& handlers, const v1::GenerateRequest& request) {
    if (request.return_token_bytes()) speller_ = &handlers;
    if (stream_->open()) {
      absl::StatusOr<std::string> id = handlers.Generate(this->caller(), request, stream_);
      if (id.ok()) {
        request_id_ = *std::move(id);
      } else {
        stream_->Fail(id.status());
      }
    }
    Pump();
  }

  void OnCancel() override { stream_->Fail(absl::CancelledError("the call was cancelled")); }

 protected:
  void Pump() {
    while (const std::optional<absl::StatusOr<ReplyPiece>> piece = stream_->Take()) {
      if (!piece->ok()) return this->End(piece->status());
      if (!Send(**piece)) return;
    }
  }

  void Fill(const ReplyPiece& piece, v1::GenerateResponse& response) const {
    WritePiece(piece, request_id_, response);
    if (speller_ != nullptr) speller_->AddTokenBytes(response);
  }

 private:
  // Returns whether it is ready for the next piece already. If not, the call may be gone.
  virtual bool Send(const ReplyPiece& piece) = 0;

  OpenStreams& open_;
  const std::shared_ptr<ReplyStream> stream_;
  std::string request_id_;
  const Handlers* speller_ = nullptr;  // Null unless the request asks for token_bytes.
};

class WholeReplyCall final : public GenerateCall<grpc::ServerUnaryReactor> {
 public:
  WholeReplyCall(Arrival arrival, v1::GenerateResponse* response, OpenStreams& open,
                 Executor& writers)
      : GenerateCall(std::move(arrival), ReplyStream::Delivery::kWhole, open, writers),
        response_(response) {}

 private:
  bool Send(const ReplyPiece& piece) override {
    Fill(piece, *response_);
    served().NoteReply(*response_);
    End(absl::OkStatus());
    return false;
  }

  v1::GenerateResponse* const response_;
};

class StreamedReplyCall final
    : public GenerateCall<grpc::ServerWriteReactor<v1::GenerateResponse>> {
 public:
  StreamedReplyCall(Arrival arrival, OpenStreams& open, Executor& writers, FeedInlet inlet)
      : GenerateCall(std::move(arrival), ReplyStream::Delivery::kPieces, open, writers),
        inlet_(std::move(inlet)) {}

  void OnWriteDone(bool ok) override {
    if (ok) {
      Pump();
    } else {
      OnCancel();
      End(absl::CancelledError("the stream is broken"));
    }
  }

 private:
  bool Send(const ReplyPiece& piece) override {
    response_.Clear();
    Fill(piece, response_);
    if (inlet_.Offer(response_)) return true;
    if (piece.last()) {
      served().NoteReply(response_);
      served().End(absl::OkStatus());
      StartWriteAndFinish(&response_, grpc::WriteOptions(), grpc::Status::OK);
    } else {
      StartWrite(&response_);
    }
    return false;
  }

  FeedInlet inlet_;
  v1::GenerateResponse response_;
};

class WorkerService final : public InferenceService, public ScreenedService {
 public:
  WorkerService(std::string model_name, const Guard& guard, CallGate& gate,
                Executor& session_threads, int max_message_mib)
      : ScreenedService(max_message_mib),
        model_name_(std::move(model_name)),
        guard_(guard),
        gate_(gate),
        session_threads_(session_threads),
        text_threads_(std::clamp(UsableCpus() / 2, 4, 16)),
        writers_(std::clamp(UsableCpus() / 4, 1, 4)),
        metrics_([this](Readings& readings) {
          v1::GetStatusResponse status;
          Describe(*status.add_replicas());
          ReadReplicas(status, readings);
        }) {}

  grpc::Service* grpc_service() override { return this; }
  grpc::Service* feed_service() override { return &feeds_; }
  void StartServing(Handlers& handlers) override { handlers_ = &handlers; }
  void ReportDraining() override { draining_ = true; }
  void CutOffReplies() override {
    open_.FailAll(absl::UnavailableError("the worker is shutting down"));
  }
  void ReportFailure(const absl::Status& reason) override {
    failure_ = absl::StrFormat("the replica has failed: %s", reason.message());
    failed_ = true;
    open_.FailAll(CrashError(failure_));
  }

  grpc::ServerUnaryReactor* Generate(RpcContext* context, const v1::GenerateRequest* request,
                                     v1::GenerateResponse* response) override {
    return StartReply(
        new WholeReplyCall({guard_, context, NamesOf(*request)}, response, open_, writers_),
        request);
  }
  grpc::ServerWriteReactor<v1::GenerateResponse>* GenerateStream(
      RpcContext* context, const v1::GenerateRequest* request) override {
    return StartReply(new StreamedReplyCall({guard_, context, NamesOf(*request, "GenerateStream")},
                                            open_, writers_, FeedInlet(feeds_, *context)),
                      request);
  }
  grpc::ServerUnaryReactor* CreateSession(RpcContext* context,
                                          const v1::CreateSessionRequest* request,
                                          v1::Session* response) override {
    return StartUnary(session_threads_, context, request, response);
  }
  grpc::ServerUnaryReactor* AppendMessages(RpcContext* context,
                                           const v1::AppendMessagesRequest* request,
                                           v1::Session* response) override {
    return StartUnary(session_threads_, context, request, response);
  }
  // A turn that is draining can still be stopped.
  grpc::ServerUnaryReactor* StopTurn(RpcContext* context, const v1::StopTurnRequest* request,
                                     v1::Session* response) override {
    return StartUnary(session_threads_, context, request, response, /*gated=*/false);
  }
  grpc::ServerUnaryReactor* GetSession(RpcContext* context, const v1::GetSessionRequest* request,
                                       v1::Session* response) override {
    return StartUnary(session_threads_, context, request, response);
  }
  grpc::ServerUnaryReactor* ForkSession(RpcContext* context, const v1::ForkSessionRequest* request,
                                        v1::Session* response) override {
    return StartUnary(session_threads_, context, request, response);
  }
  grpc::ServerUnaryReactor* DeleteSession(RpcContext* context,
                                          const v1::DeleteSessionRequest* request,
                                          v1::DeleteSessionResponse* response) override {
    return StartUnary(session_threads_, context, request, response);
  }
  grpc::ServerUnaryReactor* ListSessions(RpcContext* context,
                                         const v1::ListSessionsRequest* request,
                                         v1::ListSessionsResponse* response) override {
    return StartUnary(session_threads_, context, request, response);
  }
  grpc::ServerUnaryReactor* Tokenize(RpcContext* context, const v1::TokenizeRequest* request,
                                     v1::TokenizeResponse* response) override {
    return StartUnary(text_threads_, context, request, response);
  }

  grpc::ServerUnaryReactor* LoadAdapter(RpcContext* context, const v1::LoadAdapterRequest* request,
                                        v1::AdapterChange* response) override {
    return StartUnary(session_threads_, context, request, response);
  }
  grpc::ServerUnaryReactor* UnloadAdapter(RpcContext* context,
                                          const v1::UnloadAdapterRequest* request,
                                          v1::AdapterChange* response) override {
    return StartUnary(session_threads_, context, request, response);
  }

  grpc::ServerUnaryReactor* GetStatus(RpcContext* context, const v1::GetStatusRequest* request,
                                      v1::GetStatusResponse* response) override {
    auto* call = new UnaryCall({guard_, context, NamesOf(*request)});
    const auto answer = [this, call, response] {
      if (call->served().verdict().ok()) Describe(*response->add_replicas());
      call->End(call->served().verdict());
    };
    if (failed_) {
      answer();
    } else {
      status_thread_.Post(answer);
    }
    return call;
  }

 private:
  void Describe(v1::Replica& replica) const {
    replica.set_model(model_name_);
    replica.set_version(PARLEY_VERSION);
    replica.set_state(v1::REPLICA_STATE_LOADING);
    if (failed_) {
      replica.set_state(v1::REPLICA_STATE_EXCLUDED);
      replica.set_detail(failure_);
    } else if (const Handlers* handlers = handlers_) {
      replica.set_state(draining_ ? v1::REPLICA_STATE_DRAINING : v1::REPLICA_STATE_READY);
      handlers->Describe(replica);
    }
  }

  absl::StatusOr<CallGate::Pass> Admit(ServedCall& call, const Executor& threads, bool gated) {
    RETURN_IF_ERROR(call.verdict());
    call.NoteReplica(model_name_);
    if (handlers_ == nullptr) return absl::UnavailableError("the model is still loading");
    if (failed_) return absl::UnavailableError(failure_);
    if (threads.backlog() >= kMaxBacklog) {
      return Error(absl::StatusCode::kResourceExhausted, "%d calls are waiting to start",
                   kMaxBacklog);
    }
    if (!gated) return nullptr;
    return gate_.Enter();
  }

  // Ends the call at once, or else runs `work` on `threads`.
  template <typename AnyCall>
  AnyCall* Start(AnyCall* call, Executor& threads, bool gated, std::function<void()> work) {
    absl::StatusOr<CallGate::Pass> pass = Admit(call->served(), threads, gated);
    if (pass.ok()) {
      call->Hold(*std::move(pass));
      threads.Post(std::move(work));
    } else {
      call->End(pass.status());
    }
    return call;
  }

  template <typename ReplyCall>
  ReplyCall* StartReply(ReplyCall* call, const v1::GenerateRequest* request) {
    return Start(call, request->session_id().empty() ? text_threads_ : session_threads_,
                 /*gated=*/true, [this, call, request] { call->Run(*handlers_, *request); });
  }

  template <typename Request, typename Response>
  UnaryCall* StartUnary(Executor& threads, RpcContext* context, const Request* request,
                        Response* response, bool gated = true) {
    auto* call = new UnaryCall({guard_, context, NamesOf(*request)});
    return Start(call, threads, gated, [this, call, context, request, response] {
      call->End(context->IsCancelled()
                    ? absl::CancelledError("the call was cancelled")
                    : handlers_.load()->Handle(call->caller(), *request, *response));
    });
  }

  const std::string model_name_;
  const Guard& guard_;
  CallGate& gate_;
  std::atomic<Handlers*> handlers_ = nullptr;
  std::atomic<bool> draining_ = false;
  std::string failure_;  // Written once, before `failed_`.
  std::atomic<bool> failed_ = false;
  FeedService feeds_{guard_};
  OpenStreams open_;
  Executor& session_threads_;
  Executor text_threads_;
  // gRPC writes to the socket on the thread that asks, which must not be the engine's.
  Executor writers_;
  // The status may wait for another rank, which may be frozen.
  Executor status_thread_{1};
  const MetricsSource metrics_;
};

}  // namespace

std::unique_ptr<InferenceService> InferenceService::Create(std::string model_name,
                                                           const Guard& guard, CallGate& gate,
                                                           Executor& session_threads,
                                                           int max_message_mib) {
  return std::make_unique<WorkerService>(std::move(model_name), guard, gate, session_threads,
                                         max_message_mib);
}

}  // namespace parley
