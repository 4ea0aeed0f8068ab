#include "cli/bench/cases.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "cli/bench/load.h"
#include "common/status.h"
#include "kernels/numeric.h"
#include "kernels/step_plan.h"

namespace parley {
namespace {

constexpr Interval kAlways = {0, std::numeric_limits<double>::infinity()};
// A load is made before it is timed, and traced while it runs.
constexpr double kMostLoadTokens = 1 << 26;
constexpr int kStreamsOfUnknownServer = 64;

absl::StatusOr<std::vector<int>> ParseCounts(const char* flag, const std::string& text,
                                             char separator) {
  std::vector<int> counts;
  for (const absl::string_view part : absl::StrSplit(text, separator)) {
    if (!absl::SimpleAtoi(part, &counts.emplace_back()) || counts.back() < 1) {
      return InvalidArgument("%s has \"%s\" where a count above 0 belongs", flag, part);
    }
  }
  return counts;
}

class Bench {
 public:
  Bench(const CaseFlags& flags, Target& target, const ServerFacts& server,
        const std::function<void(BenchRow)>& on_row)
      : flags_(flags), target_(target), server_(server), on_row_(on_row) {}

  absl::Status Decode() {
    ASSIGN_OR_RETURN(const std::vector<int> batches, ParseCounts("--batches", flags_.batches, ','));
    for (const int batch : batches) RETURN_IF_ERROR(DecodeBatch(batch));
    return absl::OkStatus();
  }

  absl::Status Prefill() {
    ASSIGN_OR_RETURN(const auto all,
                     Send(flags_.repeats + 1.0, flags_.prefill_tokens, 1, {.users_at_once = 1}));
    const auto traces = std::span(all).subspan(1);  // The first warms up.
    const double rate = flags_.prefill_tokens / PercentilesOf(FirstTokenTimes(traces))->p50;
    Report({"prefill", 1, flags_.prefill_tokens, 1, rate}, traces);
    return absl::OkStatus();
  }

  absl::Status Saturate() {
    const std::vector<std::string> pairs = absl::StrSplit(flags_.lengths, ',');
    for (const std::string& pair : pairs) {
      ASSIGN_OR_RETURN(const std::vector<int> lengths, ParseCounts("--lengths", pair, '/'));
      if (lengths.size() != 2) return InvalidArgument("--lengths has \"%s\", not IN/OUT", pair);
      int streams = flags_.streams > 0 ? flags_.streams : kStreamsOfUnknownServer;
      if (flags_.streams == 0 && server_.slots && server_.kv_tokens) {
        const int64_t fit =
            *server_.kv_tokens / RoundUp<int64_t>(int64_t{lengths[0]} + lengths[1], kPageTokens);
        streams = std::clamp<int64_t>(fit, 1, *server_.slots);
      }
      ASSIGN_OR_RETURN(const auto traces,
                       Send(flags_.requests > 0 ? flags_.requests : 2.0 * streams, lengths[0],
                            lengths[1], {.users_at_once = streams}));
      Report({"saturate", std::min<int>(streams, traces.size()), lengths[0], lengths[1],
              OverallRate(traces)},
             traces);
    }
    return absl::OkStatus();
  }

  // Requests come at random times, whether or not the earlier ones have been answered.
  absl::Status OpenLoop() {
    const double seconds = absl::ToDoubleSeconds(flags_.duration);
    const std::vector<std::string> rates = absl::StrSplit(flags_.rates, ',');
    for (const std::string& text : rates) {
      double rate = 0;
      if (!absl::SimpleAtod(text, &rate) || !(rate > 0)) {
        return InvalidArgument("--rates has \"%s\" where a rate above 0 belongs", text);
      }
      ASSIGN_OR_RETURN(std::vector<User> users, Singles(std::max(1.0, std::round(rate * seconds)),
                                                        flags_.input_tokens, flags_.output_tokens));
      // Given their number, the arrivals of a Poisson process are uniform.
      for (User& user : users) user.start = std::uniform_real_distribution(0.0, seconds)(random_);
      std::ranges::sort(users, {}, &User::start);
      ASSIGN_OR_RETURN(const auto traces, RunLoad(target_, users, {.allows_refusals = true}));
      Report({"open", MostAtOnce(traces), flags_.input_tokens, flags_.output_tokens,
              OverallRate(traces), rate},
             traces);
    }
    return absl::OkStatus();
  }

  absl::Status Conversations() {
    const double turn = 1.0 * flags_.turn_tokens + flags_.output_tokens;
    RETURN_IF_ERROR(CheckFits(flags_.users, flags_.turns * turn));
    std::vector<User> users(flags_.users);
    for (User& user : users) {
      ASSIGN_OR_RETURN(const int conversation, target_.OpenConversation());
      for (int i = 0; i < flags_.turns; ++i) {
        user.asks.push_back({Tokens(flags_.turn_tokens), flags_.output_tokens, conversation});
      }
    }
    ASSIGN_OR_RETURN(const auto traces,
                     RunLoad(target_, users, {.pause = absl::ToDoubleSeconds(flags_.think_time)}));
    Report({"conversation", flags_.users, flags_.turn_tokens, flags_.output_tokens,
            OverallRate(traces)},
           traces);
    return absl::OkStatus();
  }

  absl::Status WarmSession() { return Session("session", /*evicting_prompts=*/0); }

  absl::Status OffloadedSession() {
    if (!server_.kv_tokens) return InvalidArgument("it needs the size of the cache, and so gRPC");
    return Session("offloaded", *server_.kv_tokens / flags_.history + 1);
  }

 private:
  // Random, and new on every run, so that no cache holds them.
  std::vector<int32_t> Tokens(int count) {
    std::vector<int32_t> tokens(count);
    for (int32_t& token : tokens) token = static_cast<int32_t>(random_() % server_.vocab_size);
    return tokens;
  }

  // In doubles, since products of flags can pass any integer.
  absl::Status CheckFits(double contexts, double tokens) const {
    if (tokens > server_.max_context) {
      return InvalidArgument("it needs a context of %.0f tokens, and the server's is %d", tokens,
                             server_.max_context);
    }
    if (contexts * std::max(tokens, 64.0) > kMostLoadTokens) {
      return InvalidArgument("%.0f contexts of %.0f tokens are too many for one load", contexts,
                             tokens);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<User>> Singles(double count, int input_tokens, int output_tokens) {
    RETURN_IF_ERROR(CheckFits(count, 1.0 * input_tokens + output_tokens));
    std::vector<User> users(static_cast<size_t>(count));
    for (User& user : users) user.asks.push_back({Tokens(input_tokens), output_tokens});
    return users;
  }

  absl::StatusOr<std::vector<Trace>> Send(double count, int input_tokens, int output_tokens,
                                          const LoadShape& shape) {
    ASSIGN_OR_RETURN(const std::vector<User> users, Singles(count, input_tokens, output_tokens));
    return RunLoad(target_, users, shape);
  }

  void Report(BenchRow row, std::span<const Trace> traces, Interval interval = kAlways) {
    std::vector<double> cached(traces.size());
    std::ranges::transform(traces, cached.begin(), &Trace::cached_tokens);
    row.cached_tokens = PercentilesOf(cached)->p50;
    row.requests = static_cast<int>(traces.size());
    row.refused = static_cast<int>(std::ranges::count_if(traces, &Trace::refused));
    row.first_token = PercentilesOf(FirstTokenTimes(traces));
    row.between_tokens = PercentilesOf(TokenGaps(traces, interval));
    on_row_(std::move(row));
  }

  absl::Status DecodeBatch(int batch) {
    constexpr int kAttempts = 3;  // A fast reply can be over before a busy client reads it.
    RETURN_IF_ERROR(CheckFits(batch, flags_.decode_tokens));
    const int skip = flags_.decode_tokens / 16 + 1;  // The steps that still carry a prompt's end.
    const int enough = skip + flags_.decode_tokens;
    const int input = std::max(1, flags_.context - skip - flags_.decode_tokens / 2);
    if (server_.slots && server_.kv_tokens &&
        (batch > *server_.slots || batch * (int64_t{input} + enough) > *server_.kv_tokens)) {
      return InvalidArgument(
          "a batch of %d does not fit: the server runs %d requests at once, in %d tokens of KV",
          batch, *server_.slots, *server_.kv_tokens);
    }
    // The first streams decode while the last prompts are read, and must not end meanwhile. Where
    // tokens are counted only at the end, streams cannot be cut short, so they get less to spare.
    const bool cuts = target_.counts_tokens();
    const int spare =
        cuts ? 1024 : std::min<int64_t>(1024, (batch - 1L) * std::max(32, input / 64));
    const int output = std::max(enough, std::min(server_.max_context - input, enough + spare));
    for (int attempt = 0; attempt < kAttempts; ++attempt) {
      ASSIGN_OR_RETURN(const auto traces,
                       Send(batch, input, output, {.enough_tokens = cuts ? enough : 0}));
      const Interval interval = WholeBatchInterval(traces, skip);
      if (const std::optional<double> rate = SteadyRate(traces, interval)) {
        Report({"decode", batch, flags_.context, flags_.decode_tokens, rate}, traces, interval);
        return absl::OkStatus();
      }
    }
    return Error(absl::StatusCode::kFailedPrecondition,
                 "the %d streams were not all decoding at once for long enough to measure; raise "
                 "--decode-tokens",
                 batch);
  }

  // The other prompts come before each turn.
  absl::Status Session(const char* name, int64_t evicting_prompts) {
    // More than one, or the first token would wait for the turn's commit.
    constexpr int kReplyTokens = 4;
    RETURN_IF_ERROR(CheckFits(1, 1.0 * flags_.history + kReplyTokens +
                                     flags_.repeats * (1.0 * flags_.turn_tokens + kReplyTokens)));
    ASSIGN_OR_RETURN(const int conversation, target_.OpenConversation());
    const auto turn = [&](int tokens) {
      return RunLoad(target_, {User{{Ask{Tokens(tokens), kReplyTokens, conversation}}}}, {});
    };
    RETURN_IF_ERROR(turn(flags_.history).status());
    std::vector<Trace> traces;
    for (int i = 0; i < flags_.repeats; ++i) {
      RETURN_IF_ERROR(Send(evicting_prompts, flags_.history, 1, {.users_at_once = 1}).status());
      ASSIGN_OR_RETURN(const auto one, turn(flags_.turn_tokens));
      traces.push_back(one[0]);
    }
    Report({name, 1, flags_.turn_tokens, kReplyTokens}, traces);
    return absl::OkStatus();
  }

  const CaseFlags& flags_;
  Target& target_;
  const ServerFacts& server_;
  const std::function<void(BenchRow)>& on_row_;
  std::mt19937_64 random_{std::random_device()()};
};

struct Case {
  std::string_view name;
  absl::Status (Bench::*run)();
};

constexpr Case kCases[] = {{"decode", &Bench::Decode},
                           {"prefill", &Bench::Prefill},
                           {"saturate", &Bench::Saturate},
                           {"open", &Bench::OpenLoop},
                           {"conversation", &Bench::Conversations},
                           {"session", &Bench::WarmSession},
                           {"offloaded", &Bench::OffloadedSession}};

absl::StatusOr<std::vector<Case>> FindCases(const CaseFlags& flags) {
  std::vector<Case> cases;
  const std::vector<std::string> names = absl::StrSplit(flags.names, ',');
  for (const std::string& name : names) {
    const Case* found = std::ranges::find(kCases, name, &Case::name);
    if (found == std::end(kCases)) {
      return InvalidArgument("there is no case \"%s\": choose among %s", name, kCaseNames);
    }
    cases.push_back(*found);
  }
  return cases;
}

}  // namespace

absl::Status CheckCaseNames(const CaseFlags& flags) { return FindCases(flags).status(); }

absl::Status RunCases(const CaseFlags& flags, Target& target, const ServerFacts& server,
                      const std::function<void(BenchRow)>& on_row) {
  ASSIGN_OR_RETURN(const std::vector<Case> cases, FindCases(flags));
  Bench bench(flags, target, server, on_row);
  for (const Case& next : cases) RETURN_IF_ERROR(WithContext((bench.*next.run)(), next.name));
  return absl::OkStatus();
}

}  // namespace parley
