// A model's or an adapter's settings, beside a fixture's true tensors. Whatever loads must also
// run.

#include <filesystem>

#include "common/json.h"
#include "common/log.h"
#include "tests/fuzz/targets.h"
#include "worker/model/loader.h"
#include "worker/model/scoring.h"

namespace parley::fuzz {
namespace {

namespace fs = std::filesystem;

fs::path InFixtures(const fs::path& path) { return "tests/fixtures" / path; }

// Each seed is a fixture's folder, a zero byte, and its file of settings.
std::vector<std::string> Seeds(std::initializer_list<const char*> groups, const std::string& file) {
  std::vector<std::string> seeds;
  for (const char* group : groups) {
    for (const auto& entry : fs::directory_iterator(InFixtures(group))) {
      const absl::StatusOr<JsonDocument> json = JsonDocument::Read(entry.path() / file);
      if (!json.ok()) continue;
      seeds.push_back((group / entry.path().filename()).string() + '\0' + json->root().Minified());
    }
  }
  std::ranges::sort(seeds);
  return seeds;
}

// Returns a folder like the input's fixture, but with the input's settings.
std::optional<fs::path> Stage(std::string_view input, const std::vector<std::string>& seeds,
                              const std::string& file) {
  const std::string_view head = input.substr(0, input.find('\0') + 1);
  const auto is_its_seed = [&](const std::string& seed) { return seed.starts_with(head); };
  if (head.empty() || std::ranges::none_of(seeds, is_its_seed)) return std::nullopt;
  const fs::path fixture = head.substr(0, head.size() - 1);
  fs::path folder = fs::path(Scratch(fixture / file, input.substr(head.size()))).parent_path();
  fs::copy(InFixtures(fixture), folder,
           fs::copy_options::skip_existing | fs::copy_options::recursive);
  return folder;
}

bool LoadAndRun(const fs::path& folder, const LoadOptions& options) {
  const auto backend = OpenBackend({.device = Device::kCpu, .threads = 1}).value();
  const absl::StatusOr<LoadedModel> model = LoadModel(folder, options, *backend);
  if (!model.ok()) return CheckRefusal(model.status());
  const int count = std::min(model->max_context, 3);
  const absl::Status reserved = ReserveOneSequence(*backend, count, count).status();
  if (!reserved.ok()) return CheckRefusal(reserved);
  const int32_t adapter = options.adapters.empty() ? -1 : 0;
  PARLEY_CHECK(RunChunk(*backend, MadeUpTokens(count, model->vocab_size), 0, {}, adapter).ok());
  return true;
}

std::vector<std::string> ConfigSeeds() { return Seeds({"models", "formats"}, "config.json"); }

bool CheckConfig(std::string_view input) {
  static const std::vector<std::string> seeds = ConfigSeeds();
  const std::optional<fs::path> folder = Stage(input, seeds, "config.json");
  return folder && LoadAndRun(*folder, {});
}

bool LoadAndRunAdapter(const fs::path& folder) {
  return LoadAndRun(InFixtures("adapters/base"), {.adapters = {{"a", folder}}});
}

// Leaves out the adapters of other models.
std::vector<std::string> AdapterSeeds() {
  std::vector<std::string> seeds = Seeds({"adapters"}, "adapter_config.json");
  std::erase_if(seeds, [](const std::string& seed) {
    return !LoadAndRunAdapter(InFixtures(seed.substr(0, seed.find('\0'))));
  });
  return seeds;
}

bool CheckAdapter(std::string_view input) {
  static const std::vector<std::string> seeds = AdapterSeeds();
  const std::optional<fs::path> folder = Stage(input, seeds, "adapter_config.json");
  return folder && LoadAndRunAdapter(*folder);
}

}  // namespace

Target ConfigTarget() { return {"config", CheckConfig, ConfigSeeds}; }
Target AdapterTarget() { return {"adapter", CheckAdapter, AdapterSeeds}; }

}  // namespace parley::fuzz
