#include <atomic>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

#include "absl/time/clock.h"
#include "common/gateway_flags.h"
#include "common/log_event.h"
#include "common/rpc_server.h"
#include "common/signals.h"
#include "common/status.h"
#include "common/telemetry/metrics_port.h"
#include "common/telemetry/replica_metrics.h"
#include "gateway/discovery.h"
#include "gateway/http_front.h"
#include "gateway/service.h"

namespace parley {
namespace {

constexpr absl::Duration kTickInterval = absl::Milliseconds(25);
constexpr absl::Duration kShortestInterval = absl::Milliseconds(100);

struct Options {
  ServerFlags server;
  GatewayFlags gateway;
  std::vector<std::string> replicas;
  std::vector<std::string> replica_names;
  ClientTlsFlags replica_tls;
  absl::Duration dns_refresh = absl::Seconds(5);
};

absl::Status Run(const Options& options) {
  if (options.gateway.keepalive < kShortestInterval || options.dns_refresh < kShortestInterval) {
    return InvalidArgument("--keepalive and --dns-refresh must be at least %s",
                           absl::FormatDuration(kShortestInterval));
  }
  ASSIGN_OR_RETURN(Discovery discovery, Discovery::Create(options.replicas, options.replica_names));
  ASSIGN_OR_RETURN(const std::unique_ptr<Guard> guard,
                   Guard::Create(options.server, Guard::Role::kGateway));
  ChannelOptions channels = {.max_message_mib = options.server.max_message_mib,
                             .keepalive = options.gateway.keepalive,
                             .small_windows = true,
                             .direct = true};
  RETURN_IF_ERROR(UseTls(options.replica_tls, channels));
  Fleet fleet(channels, *guard);
  const MetricsSource replica_metrics([&](Readings& readings) {
    v1::GetStatusResponse status;
    fleet.FillStatus(&status);
    ReadReplicas(status, readings);
  });
  ASSIGN_OR_RETURN(const std::unique_ptr<HttpServer> metrics, ServeMetrics(options.server.metrics));
  CallGate gate;
  const auto service =
      MakeGatewayService({&fleet, &gate, guard.get(), options.gateway.failover_timeout},
                         options.server.max_message_mib);
  CatchTermination();
  ASSIGN_OR_RETURN(const std::unique_ptr<RpcServer> server,
                   RpcServer::Start(options.server, service.get(), &gate));
  std::atomic<bool> has_replica = false, draining = false;
  ASSIGN_OR_RETURN(const std::unique_ptr<HttpServer> http,
                   StartHttpFront(options.gateway.http, *server, *guard, fleet,
                                  [&] { return has_replica && !draining; }));

  std::thread([&] {
    for (;; absl::SleepFor(options.dns_refresh)) fleet.SetAddresses(discovery.Resolve());
  }).detach();
  std::thread([&] {
    for (;; absl::SleepFor(kTickInterval)) {
      const bool ready = fleet.Tick();
      if (has_replica.exchange(ready) != ready) server->SetReady(ready);
    }
  }).detach();

  WaitForTermination();
  draining = true;
  const absl::Time drain_end = absl::Now() + options.server.drain_timeout;
  server->Drain();
  if (http != nullptr) http->WaitUntilIdle(drain_end);
  // There is nothing to save. gRPC's own shutdown would answer the calls that arrive during it with
  // CANCELLED, which clients do not retry; a closed connection gives them UNAVAILABLE.
  absl::SleepFor(kFlushTime);
  FlushEvents();
  std::quick_exit(0);
}

}  // namespace
}  // namespace parley

int main(int argc, char** argv) {
  parley::Options options;
  parley::FlagSet flags("parley-gateway", "Routes calls to Parley's replicas. It holds no state.");
  flags.AddList("replica", "HOST:PORT", &options.replicas, "A replica, or several with commas");
  flags.AddList("replica-dns", "NAME:PORT", &options.replica_names,
                "A name with one address for each replica");
  flags.AddDuration("dns-refresh", &options.dns_refresh, "How often such names are looked up");
  parley::AddClientTlsFlags(flags, "replica", &options.replica_tls);
  parley::AddServerFlags(flags, &options.server);
  parley::AddGatewayFlags(flags, &options.gateway);
  if (const auto exit_code = flags.Parse(argc, argv)) return *exit_code;
  if (options.server.log_format == "json") parley::UseJsonLog();
  parley::SetMetricsPrefix("parley_gateway_");
  return parley::ExitCode(parley::Run(options));
}
