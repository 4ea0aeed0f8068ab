// Prints what loading a model takes, its quality report, and its perplexity on a text.

#include <sys/resource.h>

#include <cmath>
#include <numeric>

#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "common/flags.h"
#include "common/status.h"
#include "common/text_file.h"
#include "kernels/devices.h"
#include "worker/checkpoint/hub.h"
#include "worker/checkpoint/settings.h"
#include "worker/model/quality_check.h"
#include "worker/model/scoring.h"
#include "worker/text/tokenizer.h"

namespace parley {
namespace {

constexpr int kWindowTokens = 512;
constexpr int kStepRows = 256;

struct Flags {
  std::string model;
  std::string device = "auto";
  std::string quantization = "auto";
  std::string tokenizer;
  std::string windows_file;
  bool portable = false;
  bool random_weights = false;
  bool fp8_kv = false;
  bool skip_check = false;
};

void PrintReport(const QualityReport& report) {
  for (const PassageScore& passage : report.passages) {
    absl::PrintF("%s %.2f, ", passage.name, passage.loss);
  }
  absl::PrintF("chance %.2f; kernel error %.4f; quantization loss %.3f; %.2f s; %s\n",
               report.chance_loss, report.kernel_error, report.quantization_loss.value_or(0),
               report.seconds, report.passed() ? "passed" : report.failure);
}

// Each line is a JSON object whose input_ids are scored on their own.
absl::Status PrintPerplexity(const std::string& file, Backend& backend) {
  ASSIGN_OR_RETURN(const std::string text, ReadTextFile(file));
  double loss = 0;
  int64_t scored = 0;
  for (const auto line : absl::StrSplit(text, '\n', absl::SkipWhitespace())) {
    ASSIGN_OR_RETURN(const Settings window, Settings::Parse({line.data(), line.size()}, file));
    std::vector<int32_t> tokens;
    for (const Settings& id : window["input_ids"].List()) {
      tokens.push_back(static_cast<int32_t>(id.Integer(0, INT32_MAX)));
    }
    RETURN_IF_ERROR(window.status());
    ASSIGN_OR_RETURN(const Scores scores, ScoreTokens(backend, tokens, {kStepRows}));
    loss -= std::accumulate(scores.logprobs.begin(), scores.logprobs.end(), 0.0);
    scored += std::ssize(scores.logprobs);
  }
  absl::PrintF("perplexity %.3f on %d tokens\n", std::exp(loss / scored), scored);
  return absl::OkStatus();
}

absl::Status Run(const Flags& flags) {
  LoadOptions options{.random_weights = flags.random_weights};
  ASSIGN_OR_RETURN(options.quantization, ParseQuantizationRequest(flags.quantization));
  ASSIGN_OR_RETURN(const Device device, ParseDevice(flags.device));
  ASSIGN_OR_RETURN(const std::filesystem::path folder, ResolveModel(flags.model));
  if (flags.fp8_kv) options.fp8_kv = Fp8KvOptions{{.device = device}};
  std::unique_ptr<const Tokenizer> tokenizer;
  std::vector<Passage> passages;
  if (!flags.random_weights) {
    ASSIGN_OR_RETURN(tokenizer,
                     Tokenizer::Load(flags.tokenizer.empty() ? folder.string() : flags.tokenizer));
    for (const auto& [name, text] : BuiltInPassages()) {
      ASSIGN_OR_RETURN(const std::vector<int32_t> tokens, tokenizer->Encode(text));
      passages.push_back({std::string(name), tokens});
      if (flags.fp8_kv) options.fp8_kv->passages.push_back(tokens);
    }
  }

  if (!flags.skip_check)
    options.checked_passage = passages.empty() ? std::vector<int32_t>() : passages[0].tokens;

  ASSIGN_OR_RETURN(const auto backend,
                   OpenBackend({.device = device, .portable_kernels = flags.portable}));
  const absl::Time start = absl::Now();
  ASSIGN_OR_RETURN(const LoadedModel model, LoadModel(folder, options, *backend));
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  absl::PrintF("%s: loaded in %.2f s; weights %d MiB; peak host memory %d MiB\n",
               model.quantization.Describe(), absl::ToDoubleSeconds(absl::Now() - start),
               backend->Info().weight_bytes >> 20, usage.ru_maxrss >> 10);

  ASSIGN_OR_RETURN(const StepLimits limits, ReserveOneSequence(*backend, kWindowTokens, kStepRows));
  if (!flags.skip_check) {
    ASSIGN_OR_RETURN(const QualityReport report,
                     CheckQuality(model, passages, *backend, limits, kWindowTokens / kPageTokens));
    PrintReport(report);
  }
  return flags.windows_file.empty() ? absl::OkStatus()
                                    : PrintPerplexity(flags.windows_file, *backend);
}

}  // namespace
}  // namespace parley

int main(int argc, char** argv) {
  parley::Flags flags;
  parley::FlagSet set("model_benchmark", "Measures loading, the quality check and perplexity.");
  set.AddArgument("MODEL", &flags.model, true, "A folder or a Hugging Face name");
  set.AddString("device", "NAME", &flags.device, "As for parley serve");
  set.AddString("quantization", "NAME", &flags.quantization, "As for parley serve");
  set.AddSwitch("random-weights", &flags.random_weights, "As for parley serve");
  set.AddSwitch("fp8-kv", &flags.fp8_kv, "Keep the cache in FP8");
  set.AddSwitch("skip-quality-check", &flags.skip_check, "As for parley serve");
  set.AddSwitch("portable", &flags.portable, "Use the portable kernels");
  set.AddString("tokenizer", "PATH", &flags.tokenizer, "As for parley serve");
  set.AddString("windows", "FILE", &flags.windows_file,
                "Token ids to score, as benchmarks/quantize_peers.py writes them");
  if (const std::optional<int> code = set.Parse(argc, argv)) return *code;
  return parley::ExitCode(parley::Run(flags));
}
