// parley status: describes the replicas of a running server.

#include "common/status.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "cli/client.h"
#include "cli/commands.h"

namespace parley {
namespace {

template <typename... Args>
void PrintField(std::string_view name, const absl::FormatSpec<Args...>& format,
                const Args&... args) {
  absl::PrintF("  %-14s%s\n", name, absl::StrFormat(format, args...));
}

double Mib(int64_t bytes) { return bytes / 1048576.0; }

void PrintReplica(const v1::Replica& replica) {
  absl::PrintF("%s: %s\n", replica.model().empty() ? "(unknown model)" : replica.model(),
               EnumWord(v1::ReplicaState_Name(replica.state())));
  if (!replica.detail().empty()) PrintField("detail", "%s", replica.detail());
  if (!replica.address().empty()) PrintField("address", "%s", replica.address());
  if (replica.fingerprint().empty() || replica.ranks().empty()) return;
  if (replica.random_weights()) PrintField("weights", "random: replies mean nothing");

  const v1::Quantization& format = replica.quantization();
  PrintField(
      "quantization", "%s: %d-bit weights%s, %s activations, %s KV",
      EnumWord(v1::QuantizationMode_Name(format.mode())), format.bits(),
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

}  // namespace

int StatusCommand(int argc, char** argv) {
  FlagSet flags("parley status", "Describes the replicas. It exits non-zero if none is ready.");
  ClientFlags client;
  AddClientFlags(flags, &client);
  if (const auto exit_code = flags.Parse(argc, argv)) return *exit_code;
  return ExitCode(Status(client));
}

}  // namespace parley
