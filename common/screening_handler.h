#pragma once

#include <grpcpp/impl/codegen/server_callback_handlers.h>
#include <grpcpp/server_context.h>

#include <cstdint>
#include <string>
#include <utility>

#include "common/request_screen.h"
#include "common/rpc_status.h"

namespace parley {

// Ends its call at once.
template <typename Reactor>
class Refusal final : public Reactor {
 public:
  explicit Refusal(const grpc::Status& status) { this->Finish(status); }

 private:
  void OnDone() override { delete this; }
};

// What gRPC's generated code makes for a method of this kind.
template <typename Reactor, typename Request, typename... Response>
struct HandlerOf {
  using Type = grpc::internal::CallbackUnaryHandler<Request, Response...>;
};
template <typename Piece, typename Request>
struct HandlerOf<grpc::ServerWriteReactor<Piece>, Request> {
  using Type = grpc::internal::CallbackServerStreamingHandler<Request, Piece>;
};

template <typename Handler, typename Reactor>
class ScreeningHandler final : public grpc::internal::MethodHandler {
 public:
  ScreeningHandler(Handler handler, const google::protobuf::Descriptor& type, int64_t max_bytes)
      : handler_(std::move(handler)), type_(type), max_bytes_(max_bytes) {}

  void* Deserialize(grpc_call* call, grpc_byte_buffer* buffer, grpc::Status* status,
                    void** data) override {
    const absl::Status verdict = ScreenRequest(buffer, type_, max_bytes_);
    void* request = handler_.Deserialize(call, buffer, status, data);
    if (!verdict.ok()) {
      *status = {static_cast<grpc::StatusCode>(verdict.code()), std::string(verdict.message())};
    } else if (!status->ok()) {
      *status = {grpc::StatusCode::INVALID_ARGUMENT,
                 "the request is not a valid " + type_.full_name() + " with UTF-8 strings"};
    }
    return request;
  }

  // gRPC's own handler would turn any refusal into a bare UNIMPLEMENTED.
  void RunHandler(const HandlerParameter& call) override {
    if (call.status.ok()) return handler_.RunHandler(call);
    Handler refuser([&](grpc::CallbackServerContext* context, auto... /*messages*/) -> Reactor* {
      return new Refusal<Reactor>(ToGrpc(context, FromGrpc(call.status)));
    });
    refuser.RunHandler({call.call, call.server_context, call.request, grpc::Status::OK,
                        call.internal_data, call.call_requester});
  }

 private:
  Handler handler_;
  const google::protobuf::Descriptor& type_;
  const int64_t max_bytes_;
};

// For grpc::Service::MarkMethodCallback, in place of the generated handler. Every method needs one,
// since RpcServer leaves decompression to them. A request that fails never reaches `method`.
template <typename Service, typename Base, typename Reactor, typename Request, typename... Response>
grpc::internal::MethodHandler* NewScreeningHandler(
    Service* service,
    Reactor* (Base::*method)(grpc::CallbackServerContext*, const Request*, Response*...),
    int64_t max_bytes) {
  using Handler = typename HandlerOf<Reactor, Request, Response...>::Type;
  Handler handler([=](auto... arguments) { return (service->*method)(arguments...); });
  return new ScreeningHandler<Handler, Reactor>(std::move(handler), *Request::descriptor(),
                                                max_bytes);
}

}  // namespace parley
