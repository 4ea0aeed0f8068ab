#include "worker/service/ranks.h"

#include <algorithm>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "common/random_id.h"
#include "common/signals.h"
#include "common/status.h"
#include "common/text_file.h"
#include "kernels/host.h"
#include "worker/service/fatal_exit.h"
#include "worker/service/replica.h"

namespace parley {
namespace {

constexpr int kLeaderPort = 50052;
constexpr char kSecretVariable[] = "PARLEY_RANK_SECRET";
constexpr size_t kShortestSecret = 16;

std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

absl::StatusOr<int> NumberVariable(const char* name, int least) {
  if (int number = 0;
      absl::SimpleAtoi(Variable(name), &number) && number >= least && number <= kMaxRanks) {
    return number;
  }
  return InvalidArgument("%s is \"%s\"; it must be from %d to %d", name, Variable(name), least,
                         kMaxRanks);
}

// Each pod of a LeaderWorkerSet's group runs the same number of ranks.
absl::Status ReadLeaderWorkerSet(int size, RankFlags& flags) {
  const std::string leader = Variable("LWS_LEADER_ADDRESS");
  if (leader.empty() || flags.rank >= 0) return absl::OkStatus();
  ASSIGN_OR_RETURN(const int pods, NumberVariable("LWS_GROUP_SIZE", 1));
  ASSIGN_OR_RETURN(const int pod, NumberVariable("LWS_WORKER_INDEX", 0));
  if (pods == 1) return absl::OkStatus();
  if (size % pods != 0) {
    return InvalidArgument("--tensor-parallel is %d, which the group's %d pods cannot share evenly",
                           size, pods);
  }
  if (flags.leader.empty()) flags.leader = Address{leader, kLeaderPort}.ToString();
  flags.local_ranks = size / pods;
  flags.rank = pod * flags.local_ranks;
  return absl::OkStatus();
}

absl::StatusOr<RankFlags> Complete(RankFlags flags, int size) {
  RETURN_IF_ERROR(ReadLeaderWorkerSet(size, flags));
  flags.rank = std::max(flags.rank, 0);
  if (flags.local_ranks == 0)
    flags.local_ranks = flags.leader.empty() && flags.rank == 0 ? size : 1;
  if (size > kMaxRanks) {
    return InvalidArgument("--tensor-parallel is %d; the most is %d", size, kMaxRanks);
  }
  if (flags.local_ranks > size - flags.rank) {
    return InvalidArgument("--tensor-parallel is %d, so there is no rank %d", size,
                           int64_t{flags.rank} + flags.local_ranks - 1);
  }
  if (flags.leader.empty() && flags.local_ranks < size) {
    return InvalidArgument("ranks that are started apart need --leader to find each other");
  }
  return flags;
}

absl::StatusOr<std::string> ReadSecret(const RankFlags& flags) {
  std::string secret = Variable(kSecretVariable);
  if (!flags.secret_file.empty()) {
    const absl::StatusOr<std::string> text = ReadTextFile(flags.secret_file);
    RETURN_IF_ERROR(WithContext(text.status(), "--rank-secret-file"));
    secret = *text;
  } else if (flags.leader.empty()) {
    return RandomId();
  } else if (secret.empty()) {
    return InvalidArgument(
        "ranks that meet at %s need --rank-secret-file, with the same secret for all",
        flags.leader);
  }
  absl::StripAsciiWhitespace(&secret);
  if (secret.size() >= kShortestSecret) return secret;
  return InvalidArgument("the ranks' secret has %d characters; it needs at least %d", secret.size(),
                         kShortestSecret);
}

// NCCL refuses two ranks on one GPU, unless it takes them for two machines.
void PoseAsOwnMachine(int rank) {
  setenv("NCCL_HOSTID", absl::StrFormat("parley-rank-%d", rank).c_str(), 1);
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  setenv("NCCL_IB_DISABLE", "1", 1);
}

}  // namespace

void AddRankFlags(FlagSet& flags, RankFlags* ranks) {
  flags.BeginGroup("Ranks on several machines");
  flags.AddString("leader", "HOST:PORT", &ranks->leader,
                  "Where rank 0 listens for the others [LWS_LEADER_ADDRESS:50052]");
  flags.AddInt("rank", &ranks->rank, 0, "This process's rank [from LWS_WORKER_INDEX, or 0]");
  flags.AddInt("local-ranks", &ranks->local_ranks, 1,
               "Ranks to run here, from --rank on [1 with --leader, or else all]");
  flags.AddString("rank-secret-file", "FILE", &ranks->secret_file,
                  "What the ranks know each other by; the same for all");
}

absl::Status Ranks::Start(const RankFlags& given, std::span<char* const> command,
                          WorkerFlags& worker) {
  Rendezvous& rendezvous = options_.rendezvous;
  ASSIGN_OR_RETURN(const RankFlags flags, Complete(given, worker.tensor_parallel));
  rendezvous.rank = flags.rank;
  rendezvous.size = worker.tensor_parallel;
  if (rendezvous.size == 1) return absl::OkStatus();
  ASSIGN_OR_RETURN(rendezvous.secret, ReadSecret(flags));
  ASSIGN_OR_RETURN(rendezvous.leader,
                   Address::Parse(flags.leader.empty() ? "unix-abstract:parley-ranks-" + RandomId()
                                                       : flags.leader));
  if (rendezvous.leader.port == 0) return InvalidArgument("--leader needs a port other than 0");
  options_.watchdog.timeout = worker.rank_timeout;

  const bool on_cpu = worker.device == "cpu" || (worker.device == "auto" && !HasNvidiaGpu());
  if (on_cpu || worker.ranks_share_gpu) options_.memory_sharers = flags.local_ranks;
  if (worker.ranks_share_gpu) PoseAsOwnMachine(flags.rank);
  if (worker.threads == 0) worker.threads = std::max(1, UsableCpus() / flags.local_ranks);
  if (!on_cpu && worker.kv_host_mib < 0) worker.kv_host_mib = DefaultKvHostMib(flags.local_ranks);
  return StartLocalRanks(flags.local_ranks - 1, command, worker);
}

absl::Status Ranks::StartLocalRanks(int count, std::span<char* const> command,
                                    const WorkerFlags& worker) {
  const Rendezvous& rendezvous = options_.rendezvous;
  for (int i = 1; i <= count; ++i) {
    Launch launch = {.program = "parley-worker",
                     .arguments = {command.begin() + 1, command.end()},
                     .environment = {{kSecretVariable, rendezvous.secret}}};
    // The last mention of a flag counts.
    launch.arguments.insert(
        std::ranges::find(launch.arguments, "--"),
        {"--leader=" + rendezvous.leader.ToString(),
         absl::StrFormat("--rank=%d", rendezvous.rank + i), "--local-ranks=1",
         absl::StrFormat("--threads=%d", worker.threads),
         absl::StrFormat("--device-index=%d",
                         int64_t{worker.device_index} + (worker.ranks_share_gpu ? 0 : i))});
    RETURN_IF_ERROR(children_.emplace_back().Start(launch));
  }
  return absl::OkStatus();
}

absl::StatusOr<RankGroup*> Ranks::Join(bool time_collectives) {
  Rendezvous& rendezvous = options_.rendezvous;
  if (rendezvous.size == 1) return static_cast<RankGroup*>(nullptr);
  ASSIGN_OR_RETURN(rendezvous.build, BuildFingerprint());
  rendezvous.while_waiting = [this] {
    for (int i = 0; i < std::ssize(children_); ++i) {
      if (const std::optional<std::string> how = children_[i].Reap()) {
        return Error(absl::StatusCode::kAborted, "rank %d %s before it had joined",
                     options_.rendezvous.rank + i + 1, *how);
      }
    }
    return absl::OkStatus();
  };
  options_.time_collectives = time_collectives;
  options_.watchdog.wants_to_stop = [] { return WaitForTermination(absl::ZeroDuration()); };
  options_.watchdog.on_asked_to_stop = RequestTermination;
  // Ranks that share rank 0's log leave it to give the reason.
  const bool quiet = !leads() && rendezvous.leader.IsLocalSocket();
  options_.watchdog.on_end = [quiet](const absl::Status& reason) {
    if (absl::IsCancelled(reason)) std::_Exit(0);
    if (quiet) std::_Exit(1);
    ExitForFailure(reason);
  };
  ASSIGN_OR_RETURN(group_, RankGroup::Join(options_));
  return group_.get();
}

}  // namespace parley
