#include "cli/supervisor.h"

#include <algorithm>
#include <csignal>
#include <optional>
#include <span>
#include <utility>

#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "cli/client.h"
#include "cli/devices.h"
#include "cli/health_probe.h"
#include "common/gateway_flags.h"
#include "common/log_event.h"
#include "common/process.h"
#include "common/rpc_server.h"
#include "common/signals.h"
#include "common/status.h"

namespace parley {
namespace {

constexpr absl::Duration kTick = absl::Milliseconds(20);
// Loading maps and pins gigabytes, which can hold up every thread of a process.
constexpr absl::Duration kFrozenTimeoutWhileLoading = absl::Seconds(60);
constexpr absl::Duration kLongestRestartDelay = absl::Seconds(30);
constexpr absl::Duration kExitTime = absl::Seconds(5);  // Allowed after a drain.

}  // namespace

class Supervisor::Child {
 public:
  Child(std::string name, parley::Launch launch, absl::Duration frozen_timeout)
      : name_(std::move(name)), launch_(std::move(launch)), frozen_timeout_(frozen_timeout) {}

  // Its health is asked for at `socket`. Each of `announced` is a flag, and the start of the line
  // in which the child says what address that flag got. Returns those addresses, which the child
  // keeps when it starts again.
  absl::StatusOr<std::vector<std::string>> Start(
      const std::string& socket,
      const std::vector<std::pair<std::string, std::string_view>>& announced = {}) {
    std::vector<std::string> lines(announced.size());
    RETURN_IF_ERROR(process_.Start(launch_, lines));
    for (size_t i = 0; i < lines.size(); ++i) {
      const auto& [flag, start] = announced[i];
      if (!lines[i].starts_with(start)) return NotStarted("ended");
      lines[i].erase(0, start.size());
      launch_.arguments.insert(launch_.arguments.end(), {flag, lines[i]});
    }
    probe_.emplace(Address{socket});
    return lines;
  }

  bool was_ready() const { return probe_->was_ready(); }
  bool running() const { return process_.running(); }
  void Signal(int signal) { process_.Signal(signal); }

  // Kills it if it is frozen. If it has just ended, says how.
  std::optional<std::string> Check() {
    if (running() && probe_.has_value() && !killed_) {
      const bool loading = !was_ready() && !process_.Suspended();
      const absl::Duration limit =
          loading ? std::max(frozen_timeout_, kFrozenTimeoutWhileLoading) : frozen_timeout_;
      if (probe_->failing_for() >= limit) {
        Log(Severity::kWarning, "%s (pid %d) has failed its health check for %s; killing it", name_,
            process_.pid(), absl::FormatDuration(limit));
        Signal(SIGKILL);
        killed_ = true;
      }
    }
    return process_.Reap();
  }

  absl::Status NotStarted(std::string_view how) const {
    return Error(absl::StatusCode::kAborted, "%s %s before it was ready", name_, how);
  }

  void KeepRunning() {
    if (const std::optional<std::string> how = Check()) {
      ScheduleRestart(*how, was_ready());
    } else if (!running() && absl::Now() >= restart_at_) {
      probe_->Reset();
      killed_ = false;
      if (const absl::Status status = process_.Start(launch_); !status.ok()) {
        ScheduleRestart(absl::StrFormat("failed (%s)", status.message()), false);
      }
    }
  }

 private:
  // One that never became ready will probably fail again, so its attempts slow down.
  void ScheduleRestart(std::string_view how, bool had_served) {
    delay_ = had_served ? absl::ZeroDuration()
                        : std::clamp(2 * delay_, absl::Milliseconds(250), kLongestRestartDelay);
    restart_at_ = absl::Now() + delay_;
    Log(Severity::kWarning, "%s %s; starting it again%s", name_, how,
        had_served ? "" : " in " + absl::FormatDuration(delay_));
  }

  const std::string name_;
  parley::Launch launch_;
  const absl::Duration frozen_timeout_;
  std::optional<HealthProbe> probe_;
  Process process_;
  bool killed_ = false;
  absl::Duration delay_;
  absl::Time restart_at_;
};

Supervisor::Supervisor(SupervisorOptions options) : options_(std::move(options)) {}

Supervisor::~Supervisor() {
  const auto stop = [](std::span<const std::unique_ptr<Child>> children, absl::Duration patience) {
    const absl::Time limit = absl::Now() + patience;
    for (const auto& child : children) child->Signal(SIGTERM);
    while (std::ranges::any_of(children, &Child::running) && absl::Now() < limit) {
      absl::SleepFor(kTick);
      for (const auto& child : children) child->Check();
    }
  };
  if (!children_.empty()) {
    stop(std::span(children_).first(1), options_.server.drain_timeout + kExitTime);
    // Every call came through the gateway, so the workers have nothing left to finish.
    stop(std::span(children_).subspan(1), kExitTime);
  }
}

absl::Status Supervisor::Start() {
  if (options_.server.log_format == "json") UseJsonLog();
  RETURN_IF_ERROR(CheckServerFlags(options_.server));
  CatchTermination();
  RETURN_IF_ERROR(Launch());
  return WaitUntilReady();
}

absl::Status Supervisor::Launch() {
  ASSIGN_OR_RETURN(const auto environments, DivideDevices(options_.worker, options_.replicas));
  // Workers believe what a gateway says of the tenant, so only this user may reach them. Not
  // TMPDIR, which may be too long for a socket's path.
  ASSIGN_OR_RETURN(socket_folder_, LockedFolder::Create("/tmp", "parley-sockets-"));
  const std::string& folder = socket_folder_->path();
  std::vector<std::string> sockets(options_.replicas);
  for (int i = 0; i < options_.replicas; ++i) {
    sockets[i] = absl::StrFormat("unix:%s/worker-%d", folder, i);
  }

  parley::Launch gateway{"parley-gateway", options_.gateway_arguments};
  gateway.arguments.push_back("--listen=" + options_.server.listen);
  gateway.arguments.push_back("--replica=" + absl::StrJoin(sockets, ","));
  status_socket_ = options_.server.status_socket;
  if (status_socket_.empty()) {
    status_socket_ = folder + "/status";
    gateway.environment["PARLEY_STATUS_SOCKET"] = status_socket_;
  }
  for (const char* name : {"PARLEY_REPLICA_DNS", "PARLEY_REPLICA_TLS", "PARLEY_REPLICA_CA",
                           "PARLEY_REPLICA_NAME", "PARLEY_CLIENT_CERT", "PARLEY_CLIENT_KEY"}) {
    gateway.environment[name] = "";
  }
  children_.push_back(std::make_unique<Child>("the gateway", gateway, options_.frozen_timeout));
  ASSIGN_OR_RETURN(
      const std::vector<std::string> addresses,
      children_.back()->Start("unix:" + status_socket_,
                              {{"--listen", "listening "}, {"--http", kHttpAnnouncement}}));
  address_ = addresses[0];
  http_address_ = addresses[1];

  for (int i = 0; i < options_.replicas; ++i) {
    parley::Launch worker{"parley-worker", options_.worker_arguments, environments[i]};
    for (const char* name : kFrontVariables) worker.environment[name] = "";
    worker.environment["PARLEY_LOG_CALLS"] = "none";  // The gateway's line says it all.
    worker.arguments.insert(worker.arguments.end(),
                            {"--listen", sockets[i], "--", options_.worker.model});
    children_.push_back(std::make_unique<Child>(absl::StrFormat("worker %d", i), std::move(worker),
                                                options_.frozen_timeout));
    RETURN_IF_ERROR(children_.back()->Start(sockets[i]).status());
  }
  return absl::OkStatus();
}

absl::Status Supervisor::WaitUntilReady() {
  ASSIGN_OR_RETURN(Client client, Client::Open("unix:" + status_socket_, {.direct = true}));
  while (!WaitForTermination(kTick)) {
    for (const auto& child : children_) {
      if (const std::optional<std::string> how = child->Check()) return child->NotStarted(*how);
    }
    if (!std::ranges::all_of(children_, &Child::was_ready)) continue;
    const absl::StatusOr<v1::GetStatusResponse> status = client.GetStatus();
    if (!status.ok()) continue;
    int ready = 0;
    for (const v1::Replica& replica : status->replicas()) {
      if (replica.state() == v1::REPLICA_STATE_EXCLUDED) {
        return absl::FailedPreconditionError("a worker cannot be used: " + replica.detail());
      }
      ready += replica.state() == v1::REPLICA_STATE_READY ? 1 : 0;
    }
    if (ready == options_.replicas) return absl::OkStatus();
  }
  return absl::CancelledError("interrupted");
}

void Supervisor::Watch() {
  while (!WaitForTermination(kTick)) {
    for (const auto& child : children_) child->KeepRunning();
  }
}

}  // namespace parley
