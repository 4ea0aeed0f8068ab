// What the gateway adds to a token's journey. A replica with no model, in this process, sends
// tokens at a fixed pace to a client, also in this process: first directly, then through a real
// parley-gateway.

#include <unistd.h>

#include <atomic>
#include <ctime>
#include <thread>
#include <utility>

#include "cli/bench/load.h"
#include "common/process.h"
#include "common/random_id.h"
#include "common/rpc_server.h"
#include "common/status.h"
#include "worker/feed/feed_service.h"

namespace parley {
namespace {

struct Options {
  int streams = 1000;
  int tokens_per_second = 30'000;
  int tokens = 60;
};

// Like a worker's stream, it joins the tokens that come while a write is under way.
class PacedStream final : public grpc::ServerWriteReactor<v1::GenerateResponse> {
 public:
  explicit PacedStream(int tokens) : tokens_(tokens) {}

  void Open(const FeedService& feeds, grpc::CallbackServerContext& call) {
    inlet_.emplace(feeds, call);
  }

  void Generate(double made) {
    {
      const absl::MutexLock lock(&mu_);
      times_.push_back(made);
      if (std::exchange(writing_, true)) return;
    }
    OnWriteDone(true);
  }

  const std::vector<double>& times() const { return times_; }

 private:
  void OnWriteDone(bool /*ok*/) override {
    int count = 0;
    bool last = false;
    {
      const absl::MutexLock lock(&mu_);
      count = times_.size() - std::exchange(written_, times_.size());
      last = written_ == tokens_;
      writing_ = count > 0;
    }
    if (count == 0) return;
    piece_.mutable_token_ids()->Resize(count, 12345);
    piece_.set_text(" word");
    if (last) piece_.set_finish_reason(v1::FINISH_REASON_LENGTH);
    if (inlet_->Offer(piece_)) return OnWriteDone(true);
    if (last) return StartWriteAndFinish(&piece_, {}, grpc::Status::OK);
    StartWrite(&piece_);
  }
  void OnDone() override {}

  const int tokens_;
  absl::Mutex mu_;
  std::vector<double> times_;
  int written_ = 0;
  bool writing_ = false;
  v1::GenerateResponse piece_;
  std::optional<FeedInlet> inlet_;
};

class PacedReplica final : public v1::Inference::CallbackService {
 public:
  explicit PacedReplica(const FeedService& feeds) : feeds_(feeds) {}

  // Returns the first of `count` new streams. A request picks its own by its first token id.
  int AddStreams(int count, int tokens) {
    opened_ = 0;
    for (int i = 0; i < count; ++i) streams_.push_back(std::make_unique<PacedStream>(tokens));
    return streams_.size() - count;
  }
  PacedStream& stream(int index) { return *streams_[index]; }
  int opened() const { return opened_; }

 private:
  grpc::ServerWriteReactor<v1::GenerateResponse>* GenerateStream(
      grpc::CallbackServerContext* context, const v1::GenerateRequest* request) override {
    PacedStream& opening = stream(request->token_ids(0));
    opening.Open(feeds_, *context);
    ++opened_;
    return &opening;
  }

  grpc::ServerUnaryReactor* GetStatus(grpc::CallbackServerContext* context,
                                      const v1::GetStatusRequest* /*request*/,
                                      v1::GetStatusResponse* response) override {
    v1::Replica& replica = *response->add_replicas();
    replica.set_model("paced");
    replica.set_state(v1::REPLICA_STATE_READY);
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    reactor->Finish(grpc::Status::OK);
    return reactor;
  }

  const FeedService& feeds_;
  std::vector<std::unique_ptr<PacedStream>> streams_;
  std::atomic<int> opened_ = 0;
};

double CpuSeconds(pid_t pid) {
  clockid_t clock = 0;
  timespec time = {};
  if (clock_getcpuclockid(pid, &clock) == 0) clock_gettime(clock, &time);
  return absl::ToDoubleSeconds(absl::DurationFromTimespec(time));
}

// The delay from each token's making to its arrival. `burst` tokens are made at a time.
absl::StatusOr<Percentiles> MeasureDelay(const Options& options, PacedReplica& replica,
                                         Target& target, int burst) {
  const int first = replica.AddStreams(options.streams, options.tokens);
  std::vector<User> users(options.streams);
  for (int i = 0; i < options.streams; ++i) users[i].asks.push_back({.tokens = {first + i}});
  std::jthread engine([&](const std::stop_token& stop) {
    while (replica.opened() < options.streams) {
      if (stop.stop_requested()) return;
      absl::SleepFor(absl::Milliseconds(10));
    }
    const absl::Time start = absl::Now() + absl::Milliseconds(50);
    double made = 0;
    for (int64_t i = 0; i < int64_t{options.streams} * options.tokens; ++i) {
      const absl::Time due = start + absl::Seconds(i) / options.tokens_per_second;
      // A step's tokens all exist when it ends. Timing each from its own write would leave out its
      // wait for those before it, and so favour whichever way writes more slowly.
      if (i % burst == 0) {
        absl::SleepFor(due - absl::Now());
        made = TraceTime();
      }
      replica.stream(first + i % options.streams).Generate(made);
    }
  });
  ASSIGN_OR_RETURN(const std::vector<Trace> traces, RunLoad(target, users, {}));
  engine.join();
  std::vector<double> delays;
  for (int i = 0; i < options.streams; ++i) {
    int token = 0;
    for (const Trace::Arrival& arrival : traces[i].arrivals) {
      for (; token < arrival.tokens; ++token) {
        delays.push_back(arrival.time - replica.stream(first + i).times()[token]);
      }
    }
  }
  return *PercentilesOf(delays);
}

absl::Status Run(const Options& options) {
  const ServerFlags flags = {.listen = "unix-abstract:parley-" + RandomId()};
  ASSIGN_OR_RETURN(const auto guard, Guard::Create(flags, Guard::Role::kWorker));
  FeedService feeds(*guard);
  PacedReplica replica(feeds);
  CallGate gate;
  ASSIGN_OR_RETURN(const auto server,
                   RpcServer::Start(flags, &replica, &gate, Guard::Role::kWorker, &feeds));
  server->SetReady(true);
  Process gateway;
  std::string line;
  RETURN_IF_ERROR(gateway.Start(
      {"parley-gateway",
       {"--listen=127.0.0.1:0", "--http=off", "--log-calls=failed", "--replica=" + flags.listen}},
      {&line, 1}));
  ASSIGN_OR_RETURN(Client direct, Client::Open(flags.listen));
  ASSIGN_OR_RETURN(Client relayed, Client::Open(line.substr(line.find(' ') + 1)));
  const absl::Time limit = absl::Now() + absl::Seconds(10);
  for (bool ready = false; !ready; absl::SleepFor(absl::Milliseconds(20))) {
    if (absl::Now() > limit) return absl::UnavailableError("the gateway did not become ready");
    ASSIGN_OR_RETURN(const v1::GetStatusResponse status, relayed.GetStatus());
    ready = !status.replicas().empty() && status.replicas(0).state() == v1::REPLICA_STATE_READY;
  }

  const auto to_replica = MakeGrpcTarget(std::move(direct), {});
  const auto to_gateway = MakeGrpcTarget(std::move(relayed), {});
  absl::PrintF("%d streams, %d tokens a second. Delays in ms, p50 / p99.\n", options.streams,
               options.tokens_per_second);
  for (const int burst : {1, options.streams}) {
    ASSIGN_OR_RETURN(const Percentiles without, MeasureDelay(options, replica, *to_replica, burst));
    const double cpu_before = CpuSeconds(gateway.pid());
    ASSIGN_OR_RETURN(const Percentiles with, MeasureDelay(options, replica, *to_gateway, burst));
    const double cpu = (CpuSeconds(gateway.pid()) - cpu_before) / options.streams / options.tokens;
    absl::PrintF(
        "%-18s direct %.3f / %.3f, through the gateway %.3f / %.3f: adds %.3f at the median, "
        "with %.1f us of CPU a token\n",
        burst == 1 ? "evenly spaced:" : "a step at a time:", without.p50 * 1e3, without.p99 * 1e3,
        with.p50 * 1e3, with.p99 * 1e3, (with.p50 - without.p50) * 1e3, cpu * 1e6);
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace parley

int main(int argc, char** argv) {
  parley::Options options;
  parley::FlagSet flags("gateway_benchmark", "Measures what the gateway adds to a token's delay.");
  flags.AddInt("streams", &options.streams, 1, "Streams at once");
  flags.AddInt("tokens-per-second", &options.tokens_per_second, 1, "Over all streams");
  flags.AddInt("tokens", &options.tokens, 1, "In each stream");
  if (const auto exit_code = flags.Parse(argc, argv)) return *exit_code;
  return parley::ExitCode(parley::Run(options));
}
