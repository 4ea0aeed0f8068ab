#include "gateway/service.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "common/random_id.h"
#include "common/rpc_status.h"
#include "common/screened_service.h"
#include "gateway/adapter_change.h"
#include "gateway/stream_relay.h"

namespace parley {
namespace {

using Context = grpc::CallbackServerContext;
using Reactor = grpc::ServerUnaryReactor;
using Callback = std::function<void(grpc::Status)>;
using AsyncStub = v1::Inference::StubInterface::async_interface;

class UnaryRelay final : public Reactor, public Relay {
 public:
  using Sender = std::function<void(AsyncStub&, grpc::ClientContext*, Callback)>;
  // Runs after a replica's success, which reaches the client once it calls `finish`.
  using Sequel = std::function<void(std::function<void()> finish)>;

  UnaryRelay(const RelayEnvironment& environment, Context* client, RelayPlan plan, CallNames names,
             const google::protobuf::Message* response, Sender sender, Sequel sequel)
      : Relay(environment, client, std::move(plan), std::move(names)),
        reply_(dynamic_cast<const v1::GenerateResponse*>(response)),
        sender_(std::make_shared<Sender>(std::move(sender))),
        sequel_(std::move(sequel)) {}

 private:
  void Send(v1::Inference::Stub& stub, grpc::ClientContext* context) override {
    const std::shared_ptr<const Sender> sender = sender_;  // It may outlive the relay.
    (*sender)(*stub.async(), context, [this](const grpc::Status& status) {
      if (status.ok() && reply_ != nullptr) call().NoteReply(*reply_);
      OnAttemptEnd(status);
    });
  }
  void Reply(const grpc::Status& status) override {
    if (!status.ok() || !sequel_) return Finish(status);
    std::exchange(sequel_, nullptr)([this] { Finish(grpc::Status::OK); });
  }
  void OnCancel() override { Cancel(); }
  void OnDone() override { delete this; }

  const v1::GenerateResponse* const reply_;  // Null for other calls than Generate.
  const std::shared_ptr<const Sender> sender_;
  Sequel sequel_;
};

// With its id fixed here, a request can be sent again: it is applied once, and its seed, which
// derives from the id, stays the same.
template <typename Request>
Request Identified(Request request) {
  if (request.request_id().empty()) request.set_request_id(RandomId());
  return request;
}

// The start of a sessionless request's input. It ends with the first user message, so that a
// conversation that is sent whole each turn stays where it is.
std::string Prefix(const v1::GenerateRequest& request) {
  std::string prefix = request.prompt().substr(0, kPrefixBytes);
  for (const v1::Message& message : request.messages()) {
    prefix.append(message.content(), 0, kPrefixBytes);
    if (message.role() == "user" || prefix.size() >= kPrefixBytes) break;
  }
  if (!request.token_ids().empty()) {
    prefix.append(reinterpret_cast<const char*>(request.token_ids().data()),
                  std::min(kPrefixBytes, request.token_ids_size() * sizeof(int32_t)));
  }
  return prefix;
}

RelayPlan SessionPlan(const std::string& session_id, Route::ModelRule model_rule) {
  // A call with no id goes anywhere, to be told what is wrong with it.
  return {.route = {.model_rule = session_id.empty() ? Route::ModelRule::kPreferred : model_rule,
                    .needs_store = true,
                    .placement = PlaceSession(session_id, Affinity::kAlways)},
          .model_of_session = session_id};
}

RelayPlan GeneratePlan(const v1::GenerateRequest& request) {
  RelayPlan plan;
  if (request.session_id().empty()) {
    plan.route.placement = PlacePrefix(Prefix(request));
  } else {
    plan = SessionPlan(request.session_id(), Route::ModelRule::kRequired);
    plan.route.placement.affinity = Affinity::kUntilFull;
  }
  plan.route.model = request.model();
  plan.route.model_fingerprint = request.resume().model_fingerprint();
  plan.route.adapter = request.adapter();
  for (const auto& entry : request.resume().adapter_fingerprints()) {
    plan.route.adapter_fingerprints[entry.first] = entry.second;
  }
  plan.generates = true;
  return plan;
}

// For calls that any replica answers equally well.
Placement Anywhere() { return {StableHash(RandomId()), Affinity::kTieBreaker}; }

// One replica makes the change, and the others learn of it from the store.
RelayPlan AdapterPlan(const std::string& model) {
  return {{.model = model, .needs_store = true, .placement = Anywhere(), .changes_adapters = true}};
}

class GatewayService final : public ScreenedService {
 public:
  GatewayService(const RelayEnvironment& environment, int max_message_mib)
      : ScreenedService(max_message_mib), environment_(environment) {}

  Reactor* Generate(Context* client, const v1::GenerateRequest* request,
                    v1::GenerateResponse* response) override {
    return Forward(client, GeneratePlan(*request), &AsyncStub::Generate, Identified(*request),
                   response);
  }

  grpc::ServerWriteReactor<v1::GenerateResponse>* GenerateStream(
      Context* client, const v1::GenerateRequest* request) override {
    return RelayStream(environment_, client, GeneratePlan(*request), Identified(*request));
  }

  Reactor* CreateSession(Context* client, const v1::CreateSessionRequest* request,
                         v1::Session* response) override {
    v1::CreateSessionRequest named = Identified(*request);
    if (named.session_id().empty()) named.set_session_id(RandomId());
    const Route route = {.model = named.model(),
                         .needs_store = true,
                         .placement = PlaceSession(named.session_id(), Affinity::kAlways),
                         .adapter = named.adapter()};
    return Forward(client, {route}, &AsyncStub::CreateSession, std::move(named), response);
  }

  Reactor* AppendMessages(Context* client, const v1::AppendMessagesRequest* request,
                          v1::Session* response) override {
    return Forward(client, SessionPlan(request->session_id(), Route::ModelRule::kRequired),
                   &AsyncStub::AppendMessages, Identified(*request), response);
  }

  Reactor* StopTurn(Context* client, const v1::StopTurnRequest* request,
                    v1::Session* response) override {
    RelayPlan plan = SessionPlan(request->session_id(), Route::ModelRule::kRequired);
    plan.not_found = RelayPlan::NotFound::kAskOthers;  // The turn may have spilled or moved.
    plan.route.during_drain = true;
    return Forward(client, std::move(plan), &AsyncStub::StopTurn, *request, response);
  }

  Reactor* GetSession(Context* client, const v1::GetSessionRequest* request,
                      v1::Session* response) override {
    RelayPlan plan = SessionPlan(request->session_id(), Route::ModelRule::kPreferred);
    if (request->summary_only()) plan.model_of_session.clear();  // It needs no tokenizer.
    return Forward(client, std::move(plan), &AsyncStub::GetSession, *request, response);
  }

  Reactor* ForkSession(Context* client, const v1::ForkSessionRequest* request,
                       v1::Session* response) override {
    return Forward(client, SessionPlan(request->session_id(), Route::ModelRule::kPreferred),
                   &AsyncStub::ForkSession, Identified(*request), response);
  }

  Reactor* DeleteSession(Context* client, const v1::DeleteSessionRequest* request,
                         v1::DeleteSessionResponse* response) override {
    RelayPlan plan = SessionPlan(request->session_id(), Route::ModelRule::kPreferred);
    plan.not_found = RelayPlan::NotFound::kFineOnRepeat;
    return Forward(client, std::move(plan), &AsyncStub::DeleteSession, *request, response);
  }

  Reactor* ListSessions(Context* client, const v1::ListSessionsRequest* request,
                        v1::ListSessionsResponse* response) override {
    const Route route = {
        .model_rule = Route::ModelRule::kPreferred, .needs_store = true, .placement = Anywhere()};
    return Forward(client, {route}, &AsyncStub::ListSessions, *request, response);
  }

  Reactor* Tokenize(Context* client, const v1::TokenizeRequest* request,
                    v1::TokenizeResponse* response) override {
    const Route route = {.model = request->model(), .placement = Anywhere()};
    return Forward(client, {route}, &AsyncStub::Tokenize, *request, response);
  }

  Reactor* GetStatus(Context* client, const v1::GetStatusRequest* request,
                     v1::GetStatusResponse* response) override {
    Reactor* reactor = client->DefaultReactor();
    ServedCall call(*environment_.guard, *client, NamesOf(*request));
    call.End(call.verdict());
    if (call.verdict().ok()) {
      environment_.fleet->Describe(response, [reactor] { reactor->Finish(grpc::Status::OK); });
    } else {
      reactor->Finish(ToGrpc(client, call.verdict()));
    }
    return reactor;
  }

  Reactor* LoadAdapter(Context* client, const v1::LoadAdapterRequest* request,
                       v1::AdapterChange* response) override {
    return Forward(client, AdapterPlan(request->model()), &AsyncStub::LoadAdapter, *request,
                   response, AwaitFleet(client, response));
  }

  Reactor* UnloadAdapter(Context* client, const v1::UnloadAdapterRequest* request,
                         v1::AdapterChange* response) override {
    RelayPlan plan = AdapterPlan(request->model());
    plan.not_found = RelayPlan::NotFound::kFineOnRepeat;
    return Forward(client, std::move(plan), &AsyncStub::UnloadAdapter, *request, response,
                   AwaitFleet(client, response));
  }

 private:
  UnaryRelay::Sequel AwaitFleet(Context* client, v1::AdapterChange* change) const {
    return [fleet = environment_.fleet, client, change](std::function<void()> finish) {
      AwaitAdapterChange(*fleet, *client, *change, std::move(finish));
    };
  }

  template <typename Request, typename Response>
  Reactor* Forward(Context* client, RelayPlan plan,
                   void (AsyncStub::*method)(grpc::ClientContext*, const Request*, Response*,
                                             Callback),
                   Request request, Response* response, UnaryRelay::Sequel sequel = nullptr) {
    CallNames names = NamesOf(request);
    auto* relay = new UnaryRelay(
        environment_, client, std::move(plan), std::move(names), response,
        [method, request = std::move(request), response](
            AsyncStub& stub, grpc::ClientContext* context, Callback done) {
          (stub.*method)(context, &request, response, std::move(done));
        },
        std::move(sequel));
    relay->Start();
    return relay;
  }

  const RelayEnvironment environment_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeGatewayService(const RelayEnvironment& environment,
                                                  int max_message_mib) {
  return std::make_unique<GatewayService>(environment, max_message_mib);
}

}  // namespace parley
