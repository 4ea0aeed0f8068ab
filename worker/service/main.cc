#include <csignal>
#include <cstdio>
#include <memory>

#include "absl/time/clock.h"
#include "common/flags.h"
#include "common/log_event.h"
#include "common/rpc_server.h"
#include "common/server_flags.h"
#include "common/signals.h"
#include "common/status.h"
#include "common/telemetry/metrics.h"
#include "common/telemetry/metrics_port.h"
#include "common/worker_flags.h"
#include "worker/service/fatal_exit.h"
#include "worker/service/handlers.h"
#include "worker/service/inference_service.h"
#include "worker/service/quality.h"
#include "worker/service/rank_report.h"
#include "worker/service/ranks.h"
#include "worker/service/replica.h"
#include "worker/session/sessions.h"

namespace parley {
namespace {

// They mostly wait for the store. It is also the most turns that share one commit.
constexpr int kSessionThreads = 32;
// For the status of a reply that was cut off to reach its client.
constexpr absl::Duration kCutOffTime = absl::Milliseconds(250);

// The other ranks end with the same reason.
absl::StatusOr<std::unique_ptr<Replica>> Lead(const WorkerFlags& flags, RankGroup* group) {
  absl::StatusOr<std::unique_ptr<Replica>> replica = Replica::Load(flags, OpenBackend, group);
  if (group != nullptr) RETURN_IF_ERROR(group->watchdog().Fail(replica.status()));
  return replica;
}

absl::Status Follow(const WorkerFlags& flags, Ranks& ranks) {
  ASSIGN_OR_RETURN(RankGroup * group, ranks.Join(/*time_collectives=*/false));
  CatchTermination();  // Rank 0 hears of it, and needs this rank while it drains.
  return group->watchdog().Fail(Replica::Follow(flags, *group));
}

absl::Status Check(const WorkerFlags& flags, Ranks& ranks) {
  ASSIGN_OR_RETURN(RankGroup * group, ranks.Join(/*time_collectives=*/true));
  ASSIGN_OR_RETURN(const std::unique_ptr<Replica> replica, Lead(flags, group));
  absl::PrintF("%s\n", replica->Summary());
  if (!replica->kernel_fallback().empty()) absl::PrintF("%s\n", replica->kernel_fallback());
  if (replica->quality()) absl::PrintF("%s", FormatQuality(*replica->quality()));
  const std::vector<LoadedAdapter>& adapters = replica->model().adapters;
  absl::Status verdict = replica->Verdict();
  for (size_t i = 0; i < adapters.size(); ++i) {
    absl::PrintF("adapter %s: %s\n", adapters[i].name, adapters[i].kind);
    if (const auto& base = replica->quality(); base && i < base->adapters.size()) {
      absl::PrintF("%s", FormatQuality(base->adapters[i]));
    }
    verdict.Update(replica->served().FindAdapter(adapters[i].name).status());
  }
  if (group != nullptr) {
    ASSIGN_OR_RETURN(const std::string report, ReportRanks(*group, *replica));
    absl::PrintF("%s", report);
  }
  std::fflush(stdout);
  return verdict;
}

absl::Status Serve(const ServerFlags& server_flags, const WorkerFlags& flags, Ranks& ranks) {
  const absl::Time start = absl::Now();
  ASSIGN_OR_RETURN(const std::unique_ptr<Guard> guard,
                   Guard::Create(server_flags, Guard::Role::kWorker));
  CallGate gate;
  Executor session_threads(kSessionThreads);
  const std::unique_ptr<InferenceService> service = InferenceService::Create(
      flags.ServedName(), *guard, gate, session_threads, server_flags.max_message_mib);
  ASSIGN_OR_RETURN(std::unique_ptr<HttpServer> metrics, ServeMetrics(server_flags.metrics));
  ASSIGN_OR_RETURN(const std::unique_ptr<RpcServer> server,
                   RpcServer::Start(server_flags, service->grpc_service(), &gate,
                                    Guard::Role::kWorker, service->feed_service()));
  ASSIGN_OR_RETURN(const std::unique_ptr<SessionStore> store, SessionStore::Open(flags.store));
  ASSIGN_OR_RETURN(RankGroup * group, ranks.Join(/*time_collectives=*/false));
  ASSIGN_OR_RETURN(const std::unique_ptr<Replica> replica, Lead(flags, group));
  RETURN_IF_ERROR(replica->Verdict());

  CatchTermination();
  RETURN_IF_ERROR(replica->StartEngine(flags, [](const absl::Status& error) {
    ExitForFailure(WithContext(error, "the back end failed"));
  }));
  Sessions sessions(replica->served(), *store, session_threads, {.default_ttl = flags.session_ttl});
  std::unique_ptr<AdapterKeeper> adapters;
  if (!flags.adapter_dir.empty()) {
    ASSIGN_OR_RETURN(adapters, AdapterKeeper::Start(*replica, store->database(), flags));
  }
  Handlers handlers(*replica, *store, sessions, adapters.get());
  const FailureNotice notice([&](const absl::Status& reason) {
    server->SetDead();
    service->ReportFailure(reason);
  });
  service->StartServing(handlers);
  server->SetReady(true);
  Log(Severity::kInfo, "ready after %.1f s: %s", absl::ToDoubleSeconds(absl::Now() - start),
      replica->Summary());

  WaitForTermination();
  service->ReportDraining();
  server->Drain();
  service->CutOffReplies();
  gate.WaitUntilEmpty(kCutOffTime);
  server->Stop();
  metrics = nullptr;  // A scrape reads the engine.
  session_threads.Stop();
  return absl::OkStatus();
}

}  // namespace
}  // namespace parley

int main(int argc, char** argv) {
  parley::ServerFlags server;
  parley::WorkerFlags worker;
  parley::RankFlags rank_flags;
  bool check = false;
  parley::FlagSet flags("parley-worker", "Serves one replica of a model, and its sessions.");
  flags.AddSwitch("check", &check, "Load the model, report on it, and exit");
  parley::AddServerFlags(flags, &server);
  parley::AddWorkerFlags(flags, &worker);
  parley::AddRankFlags(flags, &rank_flags);
  if (const std::optional<int> code = flags.Parse(argc, argv)) return *code;
  if (const absl::Status status = parley::CheckWorkerFlags(worker); !status.ok()) {
    return parley::ExitCode(status);
  }
  if (server.log_format == "json") parley::UseJsonLog();
  parley::SetMetricsPrefix("parley_worker_");
  std::signal(SIGXFSZ, SIG_IGN);  // A limit on file size is then an error like a full disk.
  parley::Ranks ranks;
  if (const absl::Status status = ranks.Start(rank_flags, std::span(argv, argc), worker);
      !status.ok()) {
    return parley::ExitCode(status);
  }
  if (!ranks.leads()) return parley::ExitCode(parley::Follow(worker, ranks));
  return parley::ExitCode(check ? parley::Check(worker, ranks)
                                : parley::Serve(server, worker, ranks));
}
