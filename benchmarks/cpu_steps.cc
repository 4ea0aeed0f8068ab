// Times the CPU back end's steps with no server around them, on random weights in a model's shape.

#include <algorithm>
#include <cstdio>
#include <string>
#include <vector>

#include "absl/time/clock.h"
#include "benchmarks/uniform_plan.h"
#include "common/flags.h"
#include "common/status.h"
#include "kernels/cpu/backend.h"
#include "kernels/host.h"
#include "worker/checkpoint/hub.h"
#include "worker/model/loader.h"

namespace parley {
namespace {

struct Options {
  std::string model;
  std::string quantization;
  std::string kernels = cpu::SupportedIsas().front()->name;
  int threads = UsableCpus();
  absl::Duration time = absl::Seconds(1);
  std::string only;
};

struct Case {
  const char* name;
  int sequences;
  int past;
  int new_tokens;
};

constexpr Case kCases[] = {
    {"decode at 128", 1, 128, 1},
    {"decode at 1000", 1, 1000, 1},
    {"16 decoding at 128", 16, 128, 1},
    {"prefill of 256", 1, 0, 256},
};
constexpr StepLimits kLimits = {.max_context = 1024, .rows = 256, .chunks = 16, .samples = 16};
constexpr int kPages = 48;

absl::Status Time(Backend& backend, const Case& c, int vocab_size, absl::Duration time) {
  const StepPlan plan = UniformPlan(c.sequences, c.past, c.new_tokens, vocab_size);
  RETURN_IF_ERROR(backend.Launch(plan));  // Touches the memory that the case needs.
  RETURN_IF_ERROR(backend.Wait().status());
  const absl::Time first = absl::Now();
  absl::Duration fastest = absl::InfiniteDuration();
  double steps = 0;
  for (; absl::Now() < first + time; ++steps) {
    const absl::Time start = absl::Now();
    RETURN_IF_ERROR(backend.Launch(plan));
    RETURN_IF_ERROR(backend.Wait().status());
    fastest = std::min(fastest, absl::Now() - start);
  }
  const auto tokens = static_cast<double>(plan.tokens.size());
  absl::PrintF("  %-20s %7.1f tokens/s, %7.1f in the fastest step\n", c.name,
               steps * tokens / absl::ToDoubleSeconds(absl::Now() - first),
               tokens / absl::ToDoubleSeconds(fastest));
  return absl::OkStatus();
}

absl::Status Run(const Options& asked) {
  ASSIGN_OR_RETURN(const auto folder, ResolveModel(asked.model, ModelFiles::kWithoutWeights));
  LoadOptions options{.random_weights = true};
  ASSIGN_OR_RETURN(options.quantization, ParseQuantizationRequest(asked.quantization));
  const cpu::Isa* isa = cpu::FindIsa(asked.kernels);
  if (isa == nullptr) return InvalidArgument("this processor has no %s kernels", asked.kernels);
  const auto backend = OpenCpuBackend(asked.threads, *isa);
  ASSIGN_OR_RETURN(const LoadedModel model, LoadModel(folder, options, *backend));
  RETURN_IF_ERROR(backend->Reserve(kLimits));
  RETURN_IF_ERROR(backend->AllocatePages(kPages));
  // Untouched pages would all be one cached page of zeros.
  RETURN_IF_ERROR(backend->FillPages(0x3C));
  const DeviceInfo info = backend->Info();
  absl::PrintF("%s; %s; %d MB; %s\n", asked.model, model.quantization.Describe(),
               info.weight_bytes / 1000000, info.kernels);
  for (const Case& c : kCases) {
    if (std::string_view(c.name).starts_with(asked.only))
      RETURN_IF_ERROR(Time(*backend, c, model.vocab_size, asked.time));
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace parley

int main(int argc, char** argv) {
  parley::Options options;
  parley::FlagSet flags("cpu_steps", "Times the CPU back end on random weights.");
  flags.AddArgument("MODEL", &options.model, true, "A folder with config.json, or a hub name.");
  flags.AddArgument("QUANTIZATION", &options.quantization, true, "none, int4, llm-int8 or fp8.");
  flags.AddString("kernels", "NAME", &options.kernels, "The instruction set.");
  flags.AddInt("threads", &options.threads, 1, "How many compute.");
  flags.AddDuration("time", &options.time, "How long each case repeats.");
  flags.AddString("only", "TEXT", &options.only, "Runs the cases whose names start so.");
  if (const std::optional<int> code = flags.Parse(argc, argv)) return *code;
  return parley::ExitCode(parley::Run(options));
}
