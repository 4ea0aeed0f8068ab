// parley adapters: lists, loads and unloads the adapters of a running server.

#include <map>
#include <tuple>

#include "cli/client.h"
#include "cli/commands.h"
#include "common/status.h"

namespace parley {
namespace {

using Stub = v1::Inference::Stub;

// Some kinds of adapter have each replica read the whole model again.
constexpr absl::Duration kChangeTimeout = absl::Minutes(30);

struct AdaptersFlags {
  ClientFlags client;
  std::string action = "list";
  std::string name;
  std::string path;
  std::string model;
  bool replace = false;
};

// One line for each adapter that replicas agree on.
void PrintAdapters(const v1::GetStatusResponse& status) {
  std::map<std::string, int> replicas_by_model;
  std::map<std::tuple<std::string, std::string, std::string>, int> replicas_by_adapter;
  for (const v1::Replica& replica : status.replicas()) {
    ++replicas_by_model[replica.model()];
    for (const v1::Adapter& adapter : replica.adapters()) {
      const std::string about = absl::StrFormat(
          "%s  %.8s  %s", adapter.path().empty() ? "(--adapter)" : adapter.path(),
          adapter.fingerprint(), adapter.disabled() ? adapter.failure() : adapter.kind());
      ++replicas_by_adapter[{replica.model(), adapter.name(), about}];
    }
  }
  for (const auto& [adapter, replicas] : replicas_by_adapter) {
    const auto& [model, name, about] = adapter;
    absl::PrintF("%-20s  %d of %d replicas of %s  %s\n", name, replicas, replicas_by_model[model],
                 model, about);
  }
}

absl::Status List(Client& client, const AdaptersFlags& flags) {
  ASSIGN_OR_RETURN(const v1::GetStatusResponse all, client.GetStatus());
  v1::GetStatusResponse status;
  for (const v1::Replica& replica : all.replicas()) {
    if (replica.state() != v1::REPLICA_STATE_READY) continue;
    if (!flags.model.empty() && replica.model() != flags.model) continue;
    v1::Replica& kept = *status.add_replicas();
    kept.set_model(replica.model());
    kept.set_address(replica.address());
    *kept.mutable_adapters() = replica.adapters();
  }
  if (status.replicas().empty()) {
    return Error(absl::StatusCode::kUnavailable, "no replica%s is ready",
                 flags.model.empty() ? "" : " of " + flags.model);
  }
  if (flags.client.json) {
    PrintJson(status);
  } else {
    PrintAdapters(status);
  }
  return absl::OkStatus();
}

absl::Status Report(const absl::StatusOr<v1::AdapterChange>& change, const AdaptersFlags& flags) {
  RETURN_IF_ERROR(change.status());
  if (flags.client.json) {
    PrintJson(*change);
  } else if (change->has_adapter()) {
    absl::PrintF("loaded %s (%s)\n", flags.name, change->adapter().kind());
  } else {
    absl::PrintF("unloaded %s\n", flags.name);
  }
  if (change->failures().empty()) return absl::OkStatus();
  std::string message = "the change is stored, but not every replica has followed it";
  for (const auto& failure : change->failures()) {
    absl::StrAppendFormat(&message, "\n  %s: %s", failure.first, failure.second);
  }
  return absl::FailedPreconditionError(message);
}

absl::Status Load(Client& client, const AdaptersFlags& flags) {
  v1::LoadAdapterRequest request;
  request.set_model(flags.model);
  request.set_name(flags.name);
  request.set_path(flags.path.empty() ? flags.name : flags.path);
  request.set_replace(flags.replace);
  return Report(client.Call(&Stub::LoadAdapter, request, kChangeTimeout), flags);
}

absl::Status Unload(Client& client, const AdaptersFlags& flags) {
  v1::UnloadAdapterRequest request;
  request.set_model(flags.model);
  request.set_name(flags.name);
  return Report(client.Call(&Stub::UnloadAdapter, request, kChangeTimeout), flags);
}

absl::Status Adapters(const AdaptersFlags& flags) {
  const std::map<std::string, decltype(&List)> actions = {
      {"list", List}, {"load", Load}, {"unload", Unload}};
  const auto action = actions.find(flags.action);
  if (action == actions.end()) {
    return InvalidArgument("the action is \"%s\"; it must be list, load or unload", flags.action);
  }
  if ((flags.action == "list") != flags.name.empty() ||
      (flags.action != "load" && !flags.path.empty())) {
    return InvalidArgument("`parley adapters` takes list, load NAME [PATH] or unload NAME");
  }
  ASSIGN_OR_RETURN(Client client, Client::Open(flags.client));
  return action->second(client, flags);
}

}  // namespace

int AdaptersCommand(int argc, char** argv) {
  FlagSet flags("parley adapters", "Manages the adapters of a running server.");
  AdaptersFlags adapters;
  flags.AddArgument("ACTION", &adapters.action, /*required=*/false, "list, load or unload [list]");
  flags.AddArgument("NAME", &adapters.name, /*required=*/false, "What requests call the adapter");
  flags.AddArgument("PATH", &adapters.path, /*required=*/false,
                    "load: its folder or file within the workers' --adapter-dir [NAME]");
  AddClientFlags(flags, &adapters.client);
  flags.AddString("model", "NAME", &adapters.model, "Needed where several are served");
  flags.AddSwitch("replace", &adapters.replace, "load: take the place of another of that name");
  if (const auto exit_code = flags.Parse(argc, argv)) return *exit_code;
  return ExitCode(Adapters(adapters));
}

}  // namespace parley
