#include "common/rpc_server.h"

#include <grpcpp/channel.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_context.h>
#include <grpcpp/version_info.h>

#include <csignal>
#include <cstdio>

#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "common/address.h"
#include "common/health.h"
#include "common/log_event.h"
#include "common/rpc_channel.h"
#include "common/status.h"

namespace parley {
namespace {

// Streams whose client has vanished are found within the sum of these two.
constexpr int kPingIntervalMs = 60'000;
constexpr int kPingTimeoutMs = 30'000;
// gRPC's own floor, five minutes, answers any useful keepalive with GOAWAY.
constexpr int kShortestClientPingIntervalMs = 10;
constexpr int kHealthMessageBytes = 1024;

bool HasCredentials(const ServerFlags& flags, Guard::Role role) {
  return !flags.tokens_file.empty() || !flags.tls.ca.empty() ||
         (role == Guard::Role::kWorker && !flags.gateway_secret_file.empty());
}

absl::Status CannotListen(const std::string& address) {
  return Error(
      absl::StatusCode::kUnavailable,
      "cannot listen on %s: it is in use, or is reserved, or is not an address of this machine",
      address);
}

class WithoutReflection final : public grpc::ServerBuilderOption {
  void UpdateArguments(grpc::ChannelArguments* /*arguments*/) override {}
  void UpdatePlugins(std::vector<std::unique_ptr<grpc::ServerBuilderPlugin>>* plugins) override {
    plugins->clear();
  }
};

// Later releases of gRPC log through abseil, and have no such hook.
void AdoptGrpcLog() {
#if GRPC_CPP_VERSION_MAJOR == 1 && GRPC_CPP_VERSION_MINOR < 65
  gpr_set_log_function([](gpr_log_func_args* entry) {
    // CannotListen says this in one line.
    if (absl::StrContains(entry->message, "No address added")) return;
    Log(entry->severity == GPR_LOG_SEVERITY_ERROR ? Severity::kWarning : Severity::kInfo,
        "gRPC: %s", entry->message);
  });
#endif
}

}  // namespace

void CallGate::Leave::operator()(CallGate* gate) const {
  const absl::MutexLock lock(&gate->mu_);
  --gate->running_;
}

absl::StatusOr<CallGate::Pass> CallGate::Enter() {
  const absl::MutexLock lock(&mu_);
  if (closed_) return absl::UnavailableError("the server is shutting down");
  ++running_;
  return Pass(this);
}

void CallGate::Close() {
  const absl::MutexLock lock(&mu_);
  closed_ = true;
}

int CallGate::WaitUntilEmpty(absl::Duration timeout) {
  const absl::MutexLock lock(&mu_);
  mu_.AwaitWithTimeout(
      absl::Condition(+[](int* count) { return *count == 0; }, &running_), timeout);
  return running_;
}

absl::Status CheckExposure(const ServerFlags& flags, const std::string& flag,
                           const std::string& address, Guard::Role role) {
  const absl::StatusOr<Address> parsed = Address::Parse(address);
  RETURN_IF_ERROR(WithContext(parsed.status(), flag));
  if (parsed->IsLoopback() || flags.insecure || HasCredentials(flags, role)) {
    return absl::OkStatus();
  }
  return InvalidArgument(
      "%s %s lets anyone who reaches it read and delete every session, because callers are not "
      "authenticated; add %s or --tls-client-ca, or --insecure if the network is trusted",
      flag, address, role == Guard::Role::kWorker ? "--gateway-secret-file" : "--tokens-file");
}

bool CameByStatusSocket(const grpc::ServerContextBase& context) {
  const std::shared_ptr<const grpc::AuthContext> peer = context.auth_context();
  if (peer == nullptr) return false;
  const auto types = peer->FindPropertyValues(GRPC_TRANSPORT_SECURITY_TYPE_PROPERTY_NAME);
  return !types.empty() && types[0] == "local";
}

absl::Status CheckServerFlags(const ServerFlags& flags, Guard::Role role) {
  if (!flags.tls.ca.empty() && flags.tls.cert.empty()) {
    return InvalidArgument("--tls-client-ca needs --tls-cert and --tls-key");
  }
  if (flags.tls.cert.empty() != flags.tls.key.empty()) {
    return InvalidArgument("--tls-cert and --tls-key go together");
  }
  RETURN_IF_ERROR(CheckExposure(flags, "--listen", flags.listen, role));
  if (flags.max_message_mib > kLargestMessageMib) {
    return InvalidArgument("--max-message-mib is %d; the most is %d", flags.max_message_mib,
                           kLargestMessageMib);
  }
  return absl::OkStatus();
}

RpcServer::RpcServer(CallGate* gate, absl::Duration drain_timeout)
    : gate_(gate), drain_timeout_(drain_timeout) {}

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Start(const ServerFlags& flags,
                                                            grpc::Service* service, CallGate* gate,
                                                            Guard::Role role,
                                                            grpc::Service* feeds) {
  RETURN_IF_ERROR(CheckServerFlags(flags, role));
  ASSIGN_OR_RETURN(Address address, Address::Parse(flags.listen));
  PrepareGrpc();
  AdoptGrpcLog();
  std::signal(SIGPIPE, SIG_IGN);  // A closed log pipe must not end the server.
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  HealthRequest::descriptor();  // Links the protocol's description in, for reflection.

  grpc::ServerBuilder builder;
  builder.RegisterService(service);
  if (feeds != nullptr) builder.RegisterService(feeds);
  builder.SetMaxReceiveMessageSize(flags.max_message_mib << 20);
  builder.SetMaxSendMessageSize(flags.max_message_mib << 20);
  // gRPC would inflate a message to any size. ScreenRequest does it instead.
  builder.AddChannelArgument(GRPC_ARG_ENABLE_PER_MESSAGE_DECOMPRESSION, 0);
  // Otherwise a second server on the same port starts, and takes half of the connections.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kPingIntervalMs);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kPingTimeoutMs);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             kShortestClientPingIntervalMs);

  std::unique_ptr<RpcServer> server(new RpcServer(gate, flags.drain_timeout));
  if (!flags.tls.cert.empty()) {
    ASSIGN_OR_RETURN(server->tls_, TlsFiles::Open(flags.tls));
  } else if (!address.IsLoopback() && HasCredentials(flags, role)) {
    Log(Severity::kWarning,
        "without --tls-cert, tokens and prompts cross the network as plain text");
  }
  int port = 0;
  builder.AddListeningPort(
      flags.listen, server->tls_ ? server->tls_->ForServer() : grpc::InsecureServerCredentials(),
      &port);
  if (!flags.status_socket.empty()) {
    builder.AddListeningPort("unix:" + flags.status_socket,
                             grpc::experimental::LocalServerCredentials(UDS));
  }
  server->server_ = builder.BuildAndStart();
  if (server->server_ == nullptr) return CannotListen(flags.listen);
  if (!flags.health.empty()) {
    RETURN_IF_ERROR(WithContext(server->StartHealthPort(flags.health), "--health"));
  }
  server->SetReady(false);
  if (!address.IsLocalSocket()) address.port = port;
  absl::PrintF("listening %s\n", address.ToString());
  std::fflush(stdout);
  return server;
}

absl::Status RpcServer::StartHealthPort(const std::string& address) {
  ASSIGN_OR_RETURN(Address bound, Address::Parse(address));
  grpc::ServerBuilder builder;
  builder.SetOption(std::make_unique<WithoutReflection>());
  nothing_else_ = std::make_unique<grpc::CallbackGenericService>();
  builder.RegisterCallbackGenericService(nothing_else_.get());
  builder.SetMaxReceiveMessageSize(kHealthMessageBytes);
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  int port = 0;
  builder.AddListeningPort(address, grpc::InsecureServerCredentials(), &port);
  health_server_ = builder.BuildAndStart();
  if (health_server_ == nullptr) return CannotListen(address);
  if (!bound.IsLocalSocket()) bound.port = port;
  Log(Severity::kInfo, "health at %s", bound.ToString());
  return absl::OkStatus();
}

RpcServer::~RpcServer() { Stop(); }

std::vector<grpc::Server*> RpcServer::Servers() const {
  std::vector<grpc::Server*> servers = {server_.get(), health_server_.get()};
  std::erase(servers, nullptr);
  return servers;
}

std::shared_ptr<grpc::ChannelInterface> RpcServer::InProcessChannel() {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);  // The server has its own limits.
  return server_->InProcessChannel(arguments);
}

void RpcServer::Stop() {
  for (grpc::Server* server : Servers()) {
    server->Shutdown(absl::ToChronoTime(absl::Now() + kFlushTime));
  }
  FlushEvents();
}

void RpcServer::SetReady(bool ready) {
  const absl::MutexLock lock(&mu_);
  for (grpc::Server* server : Servers()) {
    server->GetHealthCheckService()->SetServingStatus(kInferenceService, ready && !draining_);
  }
}

void RpcServer::SetDead() {
  for (grpc::Server* server : Servers()) server->GetHealthCheckService()->Shutdown();
}

void RpcServer::Drain() {
  {
    const absl::MutexLock lock(&mu_);
    draining_ = true;
  }
  SetReady(false);
  gate_->Close();
  if (const int left = gate_->WaitUntilEmpty(drain_timeout_); left > 0) {
    Log(Severity::kWarning, "cutting off %d calls that outlasted --drain-timeout", left);
  }
}

}  // namespace parley
