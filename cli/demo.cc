// parley demo: serves a small model, and holds two turns with it.

#include <cstdio>
#include <cstdlib>
#include <filesystem>

#include "cli/client.h"
#include "cli/commands.h"
#include "cli/supervisor.h"
#include "common/locked_folder.h"
#include "common/signals.h"
#include "common/status.h"

namespace parley {
namespace {

constexpr const char* kQuestions[] = {
    "What is the capital of France?",
    "Name three famous sights in that city.",
};

absl::Status Converse(Client& client) {
  ASSIGN_OR_RETURN(const v1::Session session,
                   client.Call(&v1::Inference::Stub::CreateSession, v1::CreateSessionRequest()));
  for (const char* question : kQuestions) {
    if (WaitForTermination(absl::ZeroDuration())) return absl::CancelledError("interrupted");
    Show(absl::StrFormat("\nUser:      %s\nAssistant: ", question));
    v1::GenerateRequest request;
    request.set_session_id(session.session_id());
    request.mutable_sampling()->set_temperature(0);
    request.set_max_new_tokens(100);
    v1::Message& message = *request.add_messages();
    message.set_role("user");
    message.set_content(question);
    ASSIGN_OR_RETURN(const Client::Reply reply,
                     client.Stream(request, [](const std::string& text, int) { Show(text); }));
    Show(absl::StrFormat("\n           [%s]\n", reply.Summary()));
  }
  return absl::OkStatus();
}

absl::Status Demo(SupervisorOptions options) {
  std::error_code error;
  const std::string temporary = std::filesystem::temp_directory_path(error);
  if (error) return absl::FailedPreconditionError("cannot make a temporary folder; check TMPDIR");
  ASSIGN_OR_RETURN(const auto folder, LockedFolder::Create(temporary, "parley-demo-"));
  options.server.listen = "127.0.0.1:0";
  // Settings meant for a real server would lock out the demo's own client.
  for (const char* name : kFrontVariables) unsetenv(name);
  options.gateway_arguments = {"--log-calls=none", "--http=off"};
  options.worker_arguments = {"--store=sqlite:" + folder->path() + "/sessions.db",
                              "--device=" + options.worker.device,
                              "--quantization=" + options.worker.quantization};
  Supervisor supervisor(options);
  RETURN_IF_ERROR(supervisor.Start());

  ASSIGN_OR_RETURN(Client client, Client::Open(supervisor.address()));
  ASSIGN_OR_RETURN(const v1::GetStatusResponse status, client.GetStatus());
  const v1::Replica& replica = status.replicas(0);
  absl::PrintF("\n%s, quantization %s, on %s, through the gateway at %s\n", replica.model(),
               options.worker.quantization,
               replica.ranks().empty() ? "?" : replica.ranks(0).device(), supervisor.address());
  return Converse(client);
}

}  // namespace

int DemoCommand(int argc, char** argv) {
  FlagSet flags("parley demo",
                "Serves a small model on a free port and a temporary store, holds a two-turn "
                "conversation through the gateway, and exits.");
  SupervisorOptions options;
  options.worker.model = "HuggingFaceTB/SmolLM2-360M-Instruct";
  options.worker.quantization = "int4";
  flags.AddArgument("MODEL", &options.worker.model, /*required=*/false,
                    "A chat model [" + options.worker.model + "]");
  flags.AddString("device", "DEVICE", &options.worker.device, "As for `parley serve`");
  flags.AddString("quantization", "MODE", &options.worker.quantization, "As for `parley serve`");
  if (const auto exit_code = flags.Parse(argc, argv)) return *exit_code;
  return ExitCode(Demo(options));
}

}  // namespace parley
