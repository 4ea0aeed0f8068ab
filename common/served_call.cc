#include "common/served_call.h"

#include <grpcpp/client_context.h>
#include <grpcpp/server_context.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/time/clock.h"
#include "common/log_event.h"
#include "common/rpc_channel.h"
#include "common/rpc_server.h"
#include "common/status.h"
#include "common/telemetry/metrics.h"
#include "parley/v1/inference.pb.h"

namespace parley {
namespace {

constexpr char kTenantHeader[] = "parley-tenant";
constexpr size_t kLongestLoggedHeader = 200;

enum class Cost { kNone, kRequest, kReply };

struct Method {
  std::string_view name;
  Cost cost;
};

// What any tenant may call. A method that is not here needs an admin.
constexpr Method kMethods[] = {
    {"Generate", Cost::kReply},
    {"GenerateStream", Cost::kReply},
    {"CreateSession", Cost::kRequest},
    {"AppendMessages", Cost::kRequest},
    {"GetSession", Cost::kRequest},
    {"ForkSession", Cost::kRequest},
    {"ListSessions", Cost::kRequest},
    {"Tokenize", Cost::kRequest},
    // A tenant that is out of quota can still stop, delete, and see what is served.
    {"StopTurn", Cost::kNone},
    {"DeleteSession", Cost::kNone},
    {"GetStatus", Cost::kNone},
    {"OpenFeed", Cost::kNone},
};

struct CallMetrics {
  using Counters = prometheus::Family<prometheus::Counter>;
  using Histograms = prometheus::Family<prometheus::Histogram>;

  Counters& calls = NewCounter("calls_total", "Calls that have ended");
  Counters& failovers = NewCounter("failovers_total", "Times that a call lost its replica");
  Counters& refusals = NewCounter("quota_refusals_total", "Calls refused for a tenant's quota");
  Counters& prompt = NewCounter("prompt_tokens_total", "Context tokens of finished replies");
  Counters& cached = NewCounter("cached_tokens_total", "Those of them that hit the cache");
  Counters& generated = NewCounter("generated_tokens_total", "Tokens of replies that have ended");
  Histograms& duration = NewHistogram("call_seconds", "From a call's arrival to its end");
  Histograms& first_token = NewHistogram("first_token_seconds", "From arrival to the first token");
  Histograms& token_gaps = NewHistogram("inter_token_seconds", "Between a reply's tokens");

  const std::vector<double> long_times = {.001, .0025, .005, .01, .02, .035, .05, .075,
                                          .1,   .15,   .25,  .5,  .75, 1,    1.5, 2.5,
                                          5,    10,    20,   60,  120, 300};
  const std::vector<double> short_times = {.0005, .001, .0015, .002, .003, .005, .0075, .01, .015,
                                           .02,   .03,  .05,   .075, .1,   .2,   .5,    1,   5};
};

const CallMetrics& Metrics() {
  static const auto* const metrics = new CallMetrics;
  return *metrics;
}

std::string_view Header(const grpc::ServerContextBase& context, const char* name) {
  const auto found = context.client_metadata().find(name);
  if (found == context.client_metadata().end()) return {};
  return {found->second.data(), found->second.size()};
}

// The other codes' messages may quote the request.
bool MessageIsOurs(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsInternal(status) ||
         absl::IsUnauthenticated(status) || absl::IsPermissionDenied(status) ||
         absl::IsResourceExhausted(status);
}

double Milliseconds(absl::Duration time) { return absl::ToInt64Microseconds(time) / 1000.0; }

}  // namespace

ServedCall::ServedCall(const Guard& guard, grpc::ServerContextBase& context, CallNames names)
    : guard_(guard),
      context_(context),
      names_(std::move(names)),
      start_(absl::Now()),
      trace_(TraceContext::Parse(Header(context, "traceparent"), Header(context, "tracestate"))) {
  verdict_ = Admit();
}

absl::Status ServedCall::Admit() {
  if (!guard_.flags().status_socket.empty() && CameByStatusSocket(context_)) {
    if (names_.method == "GetStatus") return absl::OkStatus();
    return absl::PermissionDeniedError("--status-socket serves only GetStatus");
  }
  ASSIGN_OR_RETURN(
      caller_, guard_.Identify(Header(context_, "authorization"), Header(context_, kTenantHeader)));
  const auto* method = std::ranges::find(kMethods, names_.method, &Method::name);
  if (method == std::end(kMethods)) {
    if (caller_.admin) return absl::OkStatus();
    return Error(absl::StatusCode::kPermissionDenied,
                 "%s needs a token that --tokens-file marks as admin", names_.method);
  }
  if (method->cost == Cost::kNone || caller_.account == nullptr) return absl::OkStatus();

  const auto refusal = caller_.account->Admit(method->cost == Cost::kReply, start_);
  if (!refusal) {
    holds_reply_ = method->cost == Cost::kReply;
    return absl::OkStatus();
  }
  const int64_t seconds = std::ceil(absl::ToDoubleSeconds(refusal->retry_after));
  context_.AddTrailingMetadata("retry-after", std::to_string(seconds));
  Metrics().refusals.Add({{"tenant", tenant()}, {"quota", refusal->kind.name}}).Increment();
  return Error(absl::StatusCode::kResourceExhausted,
               "tenant %s has reached its quota, %s=%d; try again in %d s", tenant(),
               refusal->kind.name, refusal->limit, seconds);
}

void ServedCall::PassOn(grpc::ClientContext& upstream) const {
  AddBearerToken(upstream, guard_.GatewaySecret());
  upstream.AddMetadata(kTenantHeader, tenant());
  if (!trace_.traceparent.empty()) upstream.AddMetadata("traceparent", trace_.traceparent);
  if (!trace_.tracestate.empty()) upstream.AddMetadata("tracestate", trace_.tracestate);
}

void ServedCall::NoteReplica(const std::string& model, const std::string& address) {
  model_ = model;
  replica_ = address;
  // A counter that first appears at 1 shows no increase.
  if (!address.empty()) Metrics().failovers.Add({{"model", model_}});
}

void ServedCall::NoteFailover() {
  ++failovers_;
  Metrics().failovers.Add({{"model", model_}}).Increment();
}

void ServedCall::NoteTokens(int count) {
  if (count == 0) return;
  const absl::Time now = absl::Now();
  generated_tokens_ += count;
  if (token_gaps_ == nullptr) {
    const CallMetrics& metrics = Metrics();
    metrics.first_token.Add({{"model", model_}}, metrics.long_times)
        .Observe(absl::ToDoubleSeconds(now - start_));
    token_gaps_ = &metrics.token_gaps.Add({{"model", model_}}, metrics.short_times);
    first_token_ = now;
  } else {
    const double gap = absl::ToDoubleSeconds(now - last_token_) / count;
    for (int i = 0; i < count; ++i) token_gaps_->Observe(gap);
  }
  last_token_ = now;
}

void ServedCall::NoteReply(const v1::GenerateResponse& last) {
  if (names_.request_id.empty()) names_.request_id = last.request_id();
  prompt_tokens_ = last.usage().prompt_tokens();
  cached_tokens_ = last.usage().cached_tokens();
  // Not the usage's count, which has what a resumed reply began with.
  generated_tokens_ = std::max<int64_t>(generated_tokens_, last.token_ids_size());
  SettleAccount();  // The caller may send its next request as soon as it has this piece.
}

void ServedCall::SettleAccount() {
  if (!std::exchange(holds_reply_, false)) return;
  caller_.account->EndReply(prompt_tokens_ - cached_tokens_ + generated_tokens_, absl::Now());
}

void ServedCall::End(const absl::Status& status) {
  SettleAccount();
  const absl::Time now = absl::Now();
  // Gateways ask for the status twice a second.
  if (names_.method == "GetStatus" && status.ok()) return;
  Count(status, now);
  const std::string& logged = guard_.flags().log_calls;
  if (logged == "all" || (logged == "failed" && !status.ok())) WriteToLog(status, now);
}

void ServedCall::Count(const absl::Status& status, absl::Time now) const {
  const CallMetrics& metrics = Metrics();
  metrics.calls
      .Add({{"method", names_.method},
            {"code", absl::StatusCodeToString(status.code())},
            {"protocol", Header(context_, "parley-protocol") == "http" ? "http" : "grpc"}})
      .Increment();
  if (!verdict_.ok()) return;
  metrics.duration.Add({{"method", names_.method}}, metrics.long_times)
      .Observe(absl::ToDoubleSeconds(now - start_));
  if (prompt_tokens_ + generated_tokens_ == 0) return;
  prometheus::Labels labels = {{"model", model_}};
  // Only the tenants of this server's own file, so that callers cannot add series.
  if (caller_.account != nullptr) labels["tenant"] = tenant();
  metrics.prompt.Add(labels).Increment(prompt_tokens_);
  metrics.cached.Add(labels).Increment(cached_tokens_);
  metrics.generated.Add(labels).Increment(generated_tokens_);
}

void ServedCall::WriteToLog(const absl::Status& status, absl::Time now) const {
  LogFields fields;
  const auto text = [&](const char* name, std::string_view value) {
    if (!value.empty()) fields.emplace_back(name, std::string(value));
  };
  const auto count = [&](const char* name, int64_t value) {
    if (value != 0) fields.emplace_back(name, value);
  };
  text("method", names_.method);
  text("code", absl::StatusCodeToString(status.code()));
  text("tenant", tenant());
  text("request_id", names_.request_id);
  text("session_id", names_.session_id);
  text("x_request_id", Header(context_, "x-request-id").substr(0, kLongestLoggedHeader));
  text("trace_id", trace_.trace_id());
  text("span_id", trace_.span_id());
  text("model", model_);
  text("replica", replica_);
  count("failovers", failovers_);
  count("prompt_tokens", prompt_tokens_);
  count("cached_tokens", cached_tokens_);
  count("generated_tokens", generated_tokens_);
  if (token_gaps_ != nullptr) {
    fields.emplace_back("first_token_ms", Milliseconds(first_token_ - start_));
  }
  fields.emplace_back("duration_ms", Milliseconds(now - start_));
  if (absl::IsUnauthenticated(status)) text("peer", context_.peer());
  if (MessageIsOurs(status)) text("error", std::string(status.message()));
  const bool our_fault = absl::IsInternal(status) || absl::IsUnavailable(status);
  LogEvent(our_fault ? Severity::kWarning : Severity::kInfo, "call", fields);
}

}  // namespace parley
