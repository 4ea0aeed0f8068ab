// The commands that generate: generate and chat.

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <iostream>
#include <iterator>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "cli/client.h"
#include "cli/commands.h"
#include "cli/structure_flags.h"
#include "common/random_id.h"
#include "common/status.h"
#include "common/unicode.h"

namespace parley {
namespace {

using Stub = v1::Inference::Stub;

struct TurnFlags {
  ClientFlags client;
  SamplingFlags sampling;
  StructureFlags structure;
  std::string model;
  std::string adapter;
  std::string session;
  std::string system;
  std::vector<std::string> stop;
  int max_new_tokens = -1;
  bool ignore_eos = false;
  bool logprobs = false;
  bool drop_oldest = false;
  bool stats = false;
};

void AddTurnFlags(FlagSet& flags, TurnFlags* turn) {
  AddClientFlags(flags, &turn->client);
  flags.AddString("model", "NAME", &turn->model, "Needed where several are served");
  flags.AddString("adapter", "NAME", &turn->adapter, "One of the server's adapters");
  flags.AddString("session", "ID", &turn->session, "Go on with this session");
  flags.AddString("system", "TEXT", &turn->system, "A system message to put first");
  flags.AddInt("max-new-tokens", &turn->max_new_tokens, 0, "Longest reply [the context's rest]");
  flags.AddList("stop", "TEXT", &turn->stop, "End the reply before this text");
  flags.AddSwitch("ignore-eos", &turn->ignore_eos, "Go on past the model's end tokens");
  flags.AddSwitch("logprobs", &turn->logprobs, "Put each token's logprob in the JSON");
  flags.AddSwitch("drop-oldest", &turn->drop_oldest, "Leave out old turns that no longer fit");
  flags.AddSwitch("stats", &turn->stats, "Print token counts and speed on standard error");
  AddSamplingFlags(flags, &turn->sampling);
  AddStructureFlags(flags, &turn->structure);
}

v1::GenerateRequest MakeRequest(const TurnFlags& flags) {
  v1::GenerateRequest request;
  request.set_model(flags.model);
  request.set_adapter(flags.adapter);
  request.set_session_id(flags.session);
  request.set_request_id(RandomId());
  *request.mutable_sampling() = flags.sampling.ToProto();
  request.mutable_stop()->Add(flags.stop.begin(), flags.stop.end());
  if (flags.max_new_tokens >= 0) request.set_max_new_tokens(flags.max_new_tokens);
  request.set_ignore_eos(flags.ignore_eos);
  request.set_return_logprobs(flags.logprobs);
  if (flags.drop_oldest) request.set_overflow(v1::OVERFLOW_DROP_OLDEST);
  return request;
}

void AddMessages(const std::string& system, const std::string& user, v1::GenerateRequest& request) {
  const auto add = [&](const char* role, const std::string& content) {
    v1::Message& message = *request.add_messages();
    message.set_role(role);
    message.set_content(content);
  };
  if (!system.empty()) add("system", system);
  add("user", user);
}

// Streams a reply to standard output, or prints it as JSON once it is whole. Nothing more is shown
// after `stop_after`, which gets the count of tokens so far, has returned true.
absl::Status PrintReply(Client& client, const TurnFlags& flags, v1::GenerateRequest request,
                        const std::function<bool(int tokens)>& stop_after = nullptr) {
  RETURN_IF_ERROR(flags.structure.Apply(request));
  bool begun = false;
  bool stopped = false;
  const absl::StatusOr<Client::Reply> reply =
      client.Stream(request, [&](const std::string& text, int tokens) {
        if (stopped) return;
        begun |= !text.empty();
        if (!flags.client.json) Show(text);
        stopped = stop_after && stop_after(tokens);
      });
  if (begun && !flags.client.json) Show("\n");
  RETURN_IF_ERROR(reply.status());
  if (flags.client.json) {
    PrintJson(reply->response);
  } else {
    for (const v1::ToolCallPiece& call : reply->response.tool_calls()) Show(CallLine(call));
    if (!begun && reply->response.tool_calls().empty()) Show("\n");
  }
  if (flags.stats) absl::FPrintF(stderr, "[%s]\n", reply->Summary());
  return absl::OkStatus();
}

absl::StatusOr<std::string> CreateSession(Client& client, const TurnFlags& flags) {
  v1::CreateSessionRequest request;
  request.set_model(flags.model);
  request.set_adapter(flags.adapter);
  ASSIGN_OR_RETURN(const v1::Session session, client.Call(&Stub::CreateSession, request));
  return session.session_id();
}

absl::Status Generate(const TurnFlags& flags, std::string prompt, bool chat,
                      const std::string& request_id) {
  if (!chat && !flags.system.empty()) return InvalidArgument("--system needs --chat");
  if (prompt == "-") {
    prompt.assign(std::istreambuf_iterator<char>(std::cin), {});
    prompt = std::string(WithoutByteOrderMark(prompt));
  }
  v1::GenerateRequest request = MakeRequest(flags);
  if (!request_id.empty()) request.set_request_id(request_id);
  if (chat) {
    AddMessages(flags.system, prompt, request);
  } else {
    request.set_prompt(prompt);
  }
  ASSIGN_OR_RETURN(Client client, Client::Open(flags.client));
  return PrintReply(client, flags, request);
}

std::atomic<bool> interrupted;

// While the reply streams, Ctrl-C is the stop button: the session keeps what has been shown.
absl::Status ChatTurn(Client& client, const TurnFlags& flags, const std::string& message) {
  v1::GenerateRequest request = MakeRequest(flags);
  AddMessages(flags.system, message, request);
  interrupted = false;
  std::signal(SIGINT, [](int) {
    interrupted = true;
    std::signal(SIGINT, SIG_DFL);
  });
  const absl::Cleanup restore = [] { std::signal(SIGINT, SIG_DFL); };
  absl::Status stopped;
  RETURN_IF_ERROR(PrintReply(client, flags, request, [&](int tokens) {
    if (!interrupted.exchange(false)) return false;
    v1::StopTurnRequest stop;
    stop.set_session_id(request.session_id());
    stop.set_request_id(request.request_id());
    stop.set_keep_tokens(tokens);
    stop.set_summary_only(true);
    stopped = client.Call(&Stub::StopTurn, stop).status();
    return stopped.ok();
  }));
  return stopped;
}

absl::Status AnswerCalls(Client& client, const TurnFlags& flags,
                         const std::vector<std::string>& results) {
  v1::GenerateRequest request = MakeRequest(flags);
  for (const std::string& result : results) {
    const size_t equals = result.find('=');
    if (equals == std::string::npos) return InvalidArgument("--tool-result must be ID=TEXT");
    v1::Message& message = *request.add_messages();
    message.set_role("tool");
    message.set_tool_call_id(result.substr(0, equals));
    message.set_content(result.substr(equals + 1));
  }
  return PrintReply(client, flags, request);
}

absl::Status Chat(TurnFlags flags, const std::string& only_message,
                  const std::vector<std::string>& tool_results) {
  ASSIGN_OR_RETURN(Client client, Client::Open(flags.client));
  if (!tool_results.empty()) {
    if (flags.session.empty() || !only_message.empty()) {
      return InvalidArgument("--tool-result needs --session, and goes with no MESSAGE");
    }
    return AnswerCalls(client, flags, tool_results);
  }
  if (flags.session.empty()) {
    ASSIGN_OR_RETURN(flags.session, CreateSession(client, flags));
    absl::FPrintF(stderr, "session %s\n", flags.session);
  }
  if (!only_message.empty()) return ChatTurn(client, flags, only_message);
  const bool interactive = isatty(STDIN_FILENO) != 0;
  for (std::string line;;) {
    if (interactive) absl::FPrintF(stderr, "> ");
    if (!std::getline(std::cin, line)) return absl::OkStatus();
    line = std::string(WithoutByteOrderMark(line));
    absl::StripTrailingAsciiWhitespace(&line);
    if (line.empty()) continue;
    const absl::Status status = ChatTurn(client, flags, line);
    if (status.ok()) {
      flags.system.clear();
    } else if (interactive) {
      ExitCode(status);  // Prints it. A person can try again; a script should not go on.
    } else {
      return status;
    }
  }
}

}  // namespace

int GenerateCommand(int argc, char** argv) {
  FlagSet flags("parley generate", "Continues a prompt, and prints the reply as it comes.");
  std::string prompt = "-";
  std::string request_id;
  bool chat = false;
  TurnFlags turn;
  flags.AddArgument("PROMPT", &prompt, /*required=*/false, "Without it, standard input is read");
  flags.AddSwitch("chat", &chat, "Send it as a user's message, through the chat template");
  flags.AddString("request-id", "ID", &request_id, "Makes a session's turn safe to send again");
  AddTurnFlags(flags, &turn);
  if (const auto exit_code = flags.Parse(argc, argv)) return *exit_code;
  return ExitCode(Generate(turn, prompt, chat, request_id));
}

int ChatCommand(int argc, char** argv) {
  FlagSet flags("parley chat",
                "Holds a conversation in a session: one message for each line of standard input. "
                "Ctrl-C stops a reply, and Ctrl-D leaves.");
  std::string message;
  TurnFlags turn;
  flags.AddArgument("MESSAGE", &message, /*required=*/false, "Send only this one");
  std::vector<std::string> tool_results;
  flags.AddList("tool-result", "ID=TEXT", &tool_results, "Answer a call of the last reply");
  AddTurnFlags(flags, &turn);
  if (const auto exit_code = flags.Parse(argc, argv)) return *exit_code;
  return ExitCode(Chat(turn, message, tool_results));
}

}  // namespace parley
