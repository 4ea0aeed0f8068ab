// parley sessions: manages the sessions of a running server.

#include <algorithm>

#include "absl/strings/str_join.h"
#include "cli/client.h"
#include "cli/commands.h"
#include "cli/structure_flags.h"
#include "common/status.h"

namespace parley {
namespace {

using Stub = v1::Inference::Stub;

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
               empty ? "empty" : EnumWord(v1::SessionKind_Name(session.kind())), session.turn(),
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
