// The commands that look at a server: status and sessions.

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "cli/client.h"
#include "cli/commands.h"
#include "cli/structure_flags.h"
#include "common/status.h"

namespace parley {
namespace {

using Stub = v1::Inference::Stub;

// "REPLICA_STATE_READY" is "ready": each of these enums has a prefix of two words.
std::string Word(const std::string& enum_name) {
  const size_t start = enum_name.find('_', enum_name.find('_') + 1) + 1;
  return absl::AsciiStrToLower(absl::StrReplaceAll(enum_name.substr(start), {{"_", "-"}}));
}

template <typename... Args>
void PrintField(std::string_view name, const absl::FormatSpec<Args...>& format,
                const Args&... args) {
  absl::PrintF("  %-14s%s\n", name, absl::StrFormat(format, args...));
}

double Mib(int64_t bytes) { return bytes / 1048576.0; }

void PrintReplica(const v1::Replica& replica) {
  absl::PrintF("%s: %s\n", replica.model().empty() ? "(unknown model)" : replica.model(),
               Word(v1::ReplicaState_Name(replica.state())));
  if (!replica.detail().empty()) PrintField("detail", "%s", replica.detail());
  if (!replica.address().empty()) PrintField("address", "%s", replica.address());
  if (replica.fingerprint().empty() || replica.ranks().empty()) return;
  if (replica.random_weights()) PrintField("weights", "random: replies mean nothing");

  const v1::Quantization& format = replica.quantization();
  PrintField(
      "quantization", "%s: %d-bit weights%s, %s activations, %s KV",
      Word(v1::QuantizationMode_Name(format.mode())), format.bits(),
      format.group_size() > 0 ? absl::StrFormat(" in groups of %d", format.group_size()) : "",
      format.activation_type(), format.kv_type());
  PrintField("context", "%d tokens", replica.max_context());
  for (const v1::Rank& rank : replica.ranks()) {
    PrintField("device", "%s, pid %d: %.0f MiB of weights, %.0f MiB of KV", rank.device(),
               rank.pid(), Mib(rank.memory().weight_bytes()), Mib(rank.memory().kv_cache_bytes()));
    PrintField("kernels", "%s", absl::StrJoin(rank.kernels(), ", "));
  }
  if (!replica.kernel_fallback().empty()) PrintField("fallback", "%s", replica.kernel_fallback());
  const v1::Quality& quality = replica.quality();
  if (!replica.has_quality()) {
    PrintField("quality", "not checked");
  } else if (quality.passed()) {
    PrintField("quality", "passed: loss of %.2f nats a token, where chance is %.2f", quality.loss(),
               quality.chance_loss());
  } else {
    PrintField("quality", "failed, and not enforced: %s", quality.failure());
  }
  for (const v1::Adapter& adapter : replica.adapters()) {
    PrintField("adapter", "%s",
               adapter.disabled() ? adapter.failure()
                                  : absl::StrFormat("%s (%s)", adapter.name(), adapter.kind()));
  }
  const v1::Load& load = replica.load();
  PrintField("requests", "%d of %d running, %d of %d queued", load.running_requests(),
             load.max_running_requests(), load.queued_requests(), load.max_queued_requests());
  PrintField("KV tokens", "%d active and %d cached of %d; %d in host memory, %d on disk",
             load.kv_active_tokens(), load.kv_cached_tokens(), load.kv_total_tokens(),
             load.kv_host_tokens(), load.kv_disk_tokens());
  if (format.kv_type() == "fp8") PrintField("KV clipped", "%d values", load.kv_clipped_values());
  PrintField("store", "%s %s", replica.store_available() ? "available" : "unavailable",
             replica.store_id());
  PrintField("fingerprint", "%s", replica.fingerprint());
}

absl::Status Status(const ClientFlags& flags) {
  ASSIGN_OR_RETURN(Client client, Client::Open(flags));
  ASSIGN_OR_RETURN(const v1::GetStatusResponse status, client.GetStatus());
  if (flags.json) {
    PrintJson(status);
  } else {
    std::ranges::for_each(status.replicas(), PrintReplica);
  }
  const bool ready = std::ranges::any_of(status.replicas(), [](const v1::Replica& replica) {
    return replica.state() == v1::REPLICA_STATE_READY;
  });
  return ready ? absl::OkStatus() : absl::UnavailableError("no replica is ready");
}

struct SessionsFlags {
  ClientFlags client;
  std::string action = "list";
  std::string id;
  std::string model;
  std::string adapter;
  absl::Duration ttl;
  int turn = -1;
  int message_count = -1;
};

std::string Date(const google::protobuf::Timestamp& time) {
  return absl::FormatTime("%Y-%m-%d %H:%M", absl::FromUnixSeconds(time.seconds()),
                          absl::LocalTimeZone());
}

void PrintSummary(const v1::Session& session) {
  const bool empty = session.kind() == v1::SESSION_KIND_UNSPECIFIED;
  absl::PrintF("%-32s  %-5s  %4d turns  expires %s  %s%s\n", session.session_id(),
               empty ? "empty" : Word(v1::SessionKind_Name(session.kind())), session.turn(),
               Date(session.expire_time()), session.model(),
               session.adapter().empty() ? "" : " with " + session.adapter());
}

absl::Status ListSessions(Client& client, const SessionsFlags& flags) {
  v1::ListSessionsRequest request;
  request.set_model(flags.model);
  request.set_page_size(1000);
  v1::ListSessionsResponse all;
  do {
    ASSIGN_OR_RETURN(const v1::ListSessionsResponse page,
                     client.Call(&Stub::ListSessions, request));
    if (flags.client.json) {
      all.mutable_sessions()->MergeFrom(page.sessions());
    } else {
      std::ranges::for_each(page.sessions(), PrintSummary);
    }
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty());
  if (flags.client.json) PrintJson(all);
  return absl::OkStatus();
}

absl::Status ShowSession(Client& client, const SessionsFlags& flags) {
  v1::GetSessionRequest request;
  request.set_session_id(flags.id);
  ASSIGN_OR_RETURN(const v1::Session session, client.Call(&Stub::GetSession, request));
  if (flags.client.json) {
    PrintJson(session);
    return absl::OkStatus();
  }
  PrintSummary(session);
  for (const v1::Message& message : session.messages()) {
    absl::PrintF("\n%s: %s\n", message.role(), message.content());
    for (const v1::ToolCall& call : message.tool_calls()) absl::PrintF("%s", CallLine(call));
  }
  if (session.kind() == v1::SESSION_KIND_RAW) {
    absl::PrintF("\ntoken ids: %s\n", absl::StrJoin(session.token_ids(), " "));
  }
  return absl::OkStatus();
}

absl::Status PrintNew(const absl::StatusOr<v1::Session>& session, bool json) {
  RETURN_IF_ERROR(session.status());
  if (json) {
    PrintJson(*session);
  } else {
    absl::PrintF("%s\n", session->session_id());
  }
  return absl::OkStatus();
}

absl::Status CreateSession(Client& client, const SessionsFlags& flags) {
  v1::CreateSessionRequest request;
  request.set_session_id(flags.id);
  request.set_model(flags.model);
  request.set_adapter(flags.adapter);
  if (flags.ttl > absl::ZeroDuration()) {
    const timespec ttl = absl::ToTimespec(flags.ttl);
    request.mutable_ttl()->set_seconds(ttl.tv_sec);
    request.mutable_ttl()->set_nanos(ttl.tv_nsec);
  }
  return PrintNew(client.Call(&Stub::CreateSession, request), flags.client.json);
}

absl::Status ForkSession(Client& client, const SessionsFlags& flags) {
  if (flags.turn >= 0 && flags.message_count >= 0) {
    return InvalidArgument("give --turn or --message-count, not both");
  }
  v1::ForkSessionRequest request;
  request.set_session_id(flags.id);
  request.set_summary_only(!flags.client.json);
  if (flags.turn >= 0) request.set_turn(flags.turn);
  if (flags.message_count >= 0) request.set_message_count(flags.message_count);
  return PrintNew(client.Call(&Stub::ForkSession, request), flags.client.json);
}

absl::Status DeleteSession(Client& client, const SessionsFlags& flags) {
  v1::DeleteSessionRequest request;
  request.set_session_id(flags.id);
  ASSIGN_OR_RETURN(const auto response, client.Call(&Stub::DeleteSession, request));
  if (flags.client.json) PrintJson(response);
  return absl::OkStatus();
}

absl::Status Sessions(const SessionsFlags& flags) {
  struct Action {
    std::string_view name;
    absl::Status (*run)(Client&, const SessionsFlags&);
    bool needs_id;
  };
  constexpr Action kActions[] = {{"list", ListSessions, false},
                                 {"show", ShowSession, true},
                                 {"create", CreateSession, false},
                                 {"fork", ForkSession, true},
                                 {"delete", DeleteSession, true}};
  const Action* action = std::ranges::find(kActions, flags.action, &Action::name);
  if (action == std::end(kActions)) {
    return InvalidArgument("the action is \"%s\"; it must be list, show, create, fork or delete",
                           flags.action);
  }
  if (action->needs_id && flags.id.empty()) {
    return InvalidArgument("`parley sessions %s` needs a session's id", flags.action);
  }
  ASSIGN_OR_RETURN(Client client, Client::Open(flags.client));
  return action->run(client, flags);
}

}  // namespace

int StatusCommand(int argc, char** argv) {
  FlagSet flags("parley status", "Describes the replicas. It exits non-zero if none is ready.");
  ClientFlags client;
  AddClientFlags(flags, &client);
  if (const auto exit_code = flags.Parse(argc, argv)) return *exit_code;
  return ExitCode(Status(client));
}

int SessionsCommand(int argc, char** argv) {
  FlagSet flags("parley sessions", "Manages the sessions in a server's store.");
  SessionsFlags sessions;
  flags.AddArgument("ACTION", &sessions.action, /*required=*/false,
                    "list, show, create, fork or delete [list]");
  flags.AddArgument("ID", &sessions.id, /*required=*/false, "A session's id");
  AddClientFlags(flags, &sessions.client);
  flags.AddString("model", "NAME", &sessions.model, "list: only this model's; create: its model");
  flags.AddString("adapter", "NAME", &sessions.adapter, "create: its adapter");
  flags.AddDuration("ttl", &sessions.ttl, "create: its life without a turn; 0 for the server's");
  flags.AddInt("turn", &sessions.turn, 0, "fork: keep this many turns");
  flags.AddInt("message-count", &sessions.message_count, 0, "fork: keep this many messages");
  if (const auto exit_code = flags.Parse(argc, argv)) return *exit_code;
  return ExitCode(Sessions(sessions));
}

}  // namespace parley
