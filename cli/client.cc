#include "cli/client.h"

#include <google/protobuf/util/json_util.h>

#include <cstdio>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "common/access/tokens_file.h"
#include "common/log.h"
#include "common/random_id.h"
#include "common/rpc_status.h"
#include "common/status.h"
#include "common/text_file.h"
#include "common/unicode.h"

namespace parley {
namespace {

// Merging alone would replace strings, and keep a call's pieces apart.
void AddPiece(v1::GenerateResponse& piece, v1::GenerateResponse& whole) {
  whole.mutable_text()->append(piece.text());
  whole.mutable_reasoning()->append(piece.reasoning());
  for (const v1::ToolCallPiece& call : piece.tool_calls()) {
    if (call.index() >= 0 && call.index() < whole.tool_calls_size()) {
      whole.mutable_tool_calls(call.index())->mutable_arguments()->append(call.arguments());
    } else {
      *whole.add_tool_calls() = call;
    }
  }
  piece.clear_text();
  piece.clear_reasoning();
  piece.clear_tool_calls();
  whole.MergeFrom(piece);
}

}  // namespace

void AddClientFlags(FlagSet& flags, ClientFlags* client) {
  flags.AddString("server", "HOST:PORT", &client->server, "A gateway or a worker");
  flags.AddSwitch("json", &client->json, "Print JSON, for scripts");
  flags.AddString("token", "TOKEN", &client->token,
                  "A bearer token; PARLEY_TOKEN keeps it out of ps");
  flags.AddString("token-file", "FILE", &client->token_file, "A file that holds the token instead");
  AddClientTlsFlags(flags, "server", &client->tls);
}

absl::StatusOr<std::string> ClientFlags::ReadToken() const {
  if (!token_file.empty()) {
    ASSIGN_OR_RETURN(const std::string text, ReadSettingsFile(token_file));
    const absl::StatusOr<std::vector<std::string>> tokens = ParseSecrets(text);
    RETURN_IF_ERROR(WithContext(tokens.status(), "--token-file"));
    return tokens->front();
  }
  if (token.empty() || IsToken(token)) return token;
  return InvalidArgument("--token must be printable ASCII, with no space");
}

void AddSamplingFlags(FlagSet& flags, SamplingFlags* sampling) {
  flags.BeginGroup("Sampling");
  flags.AddOptional("temperature", &sampling->temperature, "0 always takes the likeliest token");
  flags.AddOptional("top-p", &sampling->top_p, "Keep the likeliest tokens up to this probability");
  flags.AddInt("top-k", &sampling->top_k, 0, "Keep this many of the likeliest tokens; 0 keeps all");
  flags.AddOptional("min-p", &sampling->min_p, "Drop tokens below this share of the likeliest");
  flags.AddOptional("seed", &sampling->seed, "The same seed gives the same reply");
  flags.AddOptional("repetition-penalty", &sampling->repetition_penalty, "1 is none");
  flags.AddOptional("presence-penalty", &sampling->presence_penalty, "From -2 to 2");
  flags.AddOptional("frequency-penalty", &sampling->frequency_penalty, "From -2 to 2");
}

v1::Sampling SamplingFlags::ToProto() const {
  v1::Sampling sampling;
  if (temperature) sampling.set_temperature(*temperature);
  if (top_p) sampling.set_top_p(*top_p);
  if (top_k >= 0) sampling.set_top_k(top_k);
  if (min_p) sampling.set_min_p(*min_p);
  if (seed) sampling.set_seed(*seed);
  if (repetition_penalty) sampling.set_repetition_penalty(*repetition_penalty);
  if (presence_penalty) sampling.set_presence_penalty(*presence_penalty);
  if (frequency_penalty) sampling.set_frequency_penalty(*frequency_penalty);
  return sampling;
}

std::string EnumWord(const std::string& enum_name) {
  const size_t start = enum_name.find('_', enum_name.find('_') + 1) + 1;
  return absl::AsciiStrToLower(absl::StrReplaceAll(enum_name.substr(start), {{"_", "-"}}));
}

void Show(const std::string& text) {
  absl::PrintF("%s", text);
  std::fflush(stdout);
}

void PrintJson(const google::protobuf::Message& message) {
  google::protobuf::util::JsonPrintOptions options;
  options.preserve_proto_field_names = true;
#if GOOGLE_PROTOBUF_VERSION >= 5026000
  options.always_print_fields_with_no_presence = true;
#else
  options.always_print_primitive_fields = true;
#endif
  std::string json;
  PARLEY_CHECK(google::protobuf::util::MessageToJsonString(message, &json, options).ok());
  absl::PrintF("%s\n", json);
  std::fflush(stdout);
}

absl::Status CheckTextFields(const google::protobuf::Message& request) {
  using Field = google::protobuf::FieldDescriptor;
  const google::protobuf::Reflection& values = *request.GetReflection();
  std::vector<const Field*> fields;
  values.ListFields(request, &fields);
  for (const Field* field : fields) {
    const bool list = field->is_repeated();
    for (int i = 0; i < (list ? values.FieldSize(request, field) : 1); ++i) {
      absl::Status status;
      if (field->type() == Field::TYPE_STRING) {
        status = CheckUtf8(list ? values.GetRepeatedString(request, field, i)
                                : values.GetString(request, field));
      } else if (field->type() == Field::TYPE_MESSAGE) {
        status = CheckTextFields(list ? values.GetRepeatedMessage(request, field, i)
                                      : values.GetMessage(request, field));
      }
      RETURN_IF_ERROR(WithContext(status, std::string(field->name())));
    }
  }
  return absl::OkStatus();
}

std::string Client::Reply::Summary() const {
  const v1::Usage& usage = response.usage();
  std::string summary = absl::StrFormat(
      "%d prompt tokens (%d cached), %d generated, first in %.0f ms", usage.prompt_tokens(),
      usage.cached_tokens(), usage.generated_tokens(), absl::ToDoubleMilliseconds(first_token));
  if (response.token_ids_size() > 1 && last_token > first_token) {
    absl::StrAppendFormat(
        &summary, ", %.1f tokens/s",
        (response.token_ids_size() - 1) / absl::ToDoubleSeconds(last_token - first_token));
  }
  return summary;
}

absl::StatusOr<Client> Client::Open(const std::string& address, const ChannelOptions& options) {
  const absl::StatusOr<Address> parsed = Address::Parse(address);
  RETURN_IF_ERROR(WithContext(parsed.status(), "--server"));
  Client client;
  client.address_ = address;
  client.options_ = options;
  client.stub_ = v1::Inference::NewStub(OpenChannel(*parsed, options));
  return client;
}

absl::StatusOr<Client> Client::Open(const ClientFlags& flags) {
  ChannelOptions options;
  RETURN_IF_ERROR(UseTls(flags.tls, options));
  ASSIGN_OR_RETURN(Client client, Open(flags.server, options));
  ASSIGN_OR_RETURN(client.token_, flags.ReadToken());
  return client;
}

absl::StatusOr<v1::GetStatusResponse> Client::GetStatus() {
  return Call(&v1::Inference::Stub::GetStatus, v1::GetStatusRequest());
}

absl::StatusOr<Client::Reply> Client::Stream(
    v1::GenerateRequest request,
    const std::function<void(const std::string& text, int tokens)>& on_piece) {
  constexpr int kAttempts = 20;
  constexpr absl::Duration kPause = absl::Milliseconds(500);
  RETURN_IF_ERROR(CheckTextFields(request));
  if (request.request_id().empty()) request.set_request_id(RandomId());
  Reply reply;
  v1::GenerateResponse& whole = reply.response;
  const absl::Time sent = absl::Now();
  for (int attempt = 1;; ++attempt) {
    grpc::ClientContext context;
    AddToken(context);
    const auto stream = stub().GenerateStream(&context, request);
    for (v1::GenerateResponse piece; stream->Read(&piece);) {
      if (!piece.token_ids().empty()) reply.last_token = absl::Now() - sent;
      if (whole.token_ids().empty()) reply.first_token = absl::Now() - sent;
      const std::string text = piece.text();
      AddPiece(piece, whole);
      on_piece(text, whole.token_ids_size());
    }
    const grpc::Status status = stream->Finish();
    if (status.ok() || whole.finish_reason() != v1::FINISH_REASON_UNSPECIFIED) return reply;
    if (status.error_code() != grpc::UNAVAILABLE || whole.token_ids().empty() ||
        attempt == kAttempts) {
      return Explain(status, context);
    }
    *request.mutable_resume()->mutable_token_ids() = whole.token_ids();
    *request.mutable_resume()->mutable_logprobs() = whole.logprobs();
    absl::SleepFor(kPause);
  }
}

absl::Status Client::Explain(const grpc::Status& status, const grpc::ClientContext& context) const {
  const absl::Status failure = FromGrpc(status);
  if (absl::IsUnavailable(failure) && !ServerAnswered(context)) {
    return Error(failure.code(), "cannot reach a server at %s; is `parley serve` running%s? (%s)",
                 address_, options_.tls ? ", and do the certificates match" : ", without TLS",
                 failure.message());
  }
  if (absl::IsUnauthenticated(failure) && token_.empty()) {
    return Error(failure.code(), "UNAUTHENTICATED: %s (see --token and --token-file)",
                 failure.message());
  }
  return WithContext(failure, absl::StatusCodeToString(failure.code()));
}

}  // namespace parley
