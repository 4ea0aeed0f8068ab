#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/clock.h"
#include "common/flags.h"
#include "common/rpc_channel.h"
#include "common/status.h"
#include "parley/v1/inference.grpc.pb.h"

namespace parley {

struct ClientFlags {
  // Empty if none is given.
  absl::StatusOr<std::string> ReadToken() const;

  std::string server = "127.0.0.1:50051";
  bool json = false;
  std::string token;
  std::string token_file;
  ClientTlsFlags tls;
};

void AddClientFlags(FlagSet& flags, ClientFlags* client);

// Those that are unset take the model's own values.
struct SamplingFlags {
  v1::Sampling ToProto() const;

  std::optional<double> temperature, top_p, min_p;
  std::optional<double> repetition_penalty, presence_penalty, frequency_penalty;
  std::optional<uint64_t> seed;
  int top_k = -1;
};

void AddSamplingFlags(FlagSet& flags, SamplingFlags* sampling);

// "REPLICA_STATE_READY" is "ready": each of these enums has a prefix of two words.
std::string EnumWord(const std::string& enum_name);

// Prints it at once.
void Show(const std::string& text);

// Prints one line, with the proto's own field names.
void PrintJson(const google::protobuf::Message& message);

// A field that is not UTF-8 would reach the server as a message that it cannot parse.
absl::Status CheckTextFields(const google::protobuf::Message& request);

// A connection to a gateway or a worker. Its errors name the status code, or the address.
class Client {
 public:
  struct Reply {
    v1::GenerateResponse response;  // The pieces, joined.
    absl::Duration first_token;     // Since the request was sent.
    absl::Duration last_token;

    // "42 prompt tokens (30 cached), 17 generated, first in 20 ms, 51.0 tokens/s"
    std::string Summary() const;
  };

  static absl::StatusOr<Client> Open(const std::string& address,
                                     const ChannelOptions& options = {});
  static absl::StatusOr<Client> Open(const ClientFlags& flags);

  v1::Inference::Stub& stub() { return *stub_; }
  // Each call on the stub needs this first.
  void AddToken(grpc::ClientContext& context) const { AddBearerToken(context, token_); }

  // For calls that do not generate.
  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(
      grpc::Status (v1::Inference::Stub::*method)(grpc::ClientContext*, const Request&, Response*),
      const Request& request, absl::Duration timeout = absl::Seconds(60)) {
    RETURN_IF_ERROR(CheckTextFields(request));
    grpc::ClientContext context;
    AddToken(context);
    context.set_deadline(absl::ToChronoTime(absl::Now() + timeout));
    Response response;
    const grpc::Status status = (stub().*method)(&context, request, &response);
    if (!status.ok()) return Explain(status, context);
    return response;
  }

  absl::StatusOr<v1::GetStatusResponse> GetStatus();

  // Streams a reply to `on_piece`, which also gets how many tokens have come. If the stream breaks,
  // it is taken up again where it was, for a few seconds.
  absl::StatusOr<Reply> Stream(
      v1::GenerateRequest request,
      const std::function<void(const std::string& text, int tokens)>& on_piece);

  absl::Status Explain(const grpc::Status& status, const grpc::ClientContext& context) const;

 private:
  std::string address_;
  std::string token_;
  ChannelOptions options_;
  std::unique_ptr<v1::Inference::Stub> stub_;
};

}  // namespace parley
