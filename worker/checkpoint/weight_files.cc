#include "worker/checkpoint/weight_files.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_join.h"
#include "common/status.h"
#include "worker/checkpoint/settings.h"

namespace parley {
namespace {

struct Container {
  std::string_view usual_name;
  std::string_view suffix;
};

// Best first.
constexpr Container kContainers[] = {
    {"model.safetensors", ".safetensors.index.json"},
    {"model.safetensors", ".safetensors"},
    {"pytorch_model.bin", ".bin.index.json"},
    {"pytorch_model.bin", ".bin"},
    {"model.pt", ".pt"},
    {"model.pth", ".pth"},
};

// What trainers and file managers leave beside the weights.
constexpr std::string_view kOtherPrefixes[] = {"adapter_",  "training_args", "optimizer",
                                               "scheduler", "rng_state",     "."};

bool MayHoldWeights(const std::string& name) {
  return std::none_of(std::begin(kOtherPrefixes), std::end(kOtherPrefixes),
                      [&](std::string_view prefix) { return name.starts_with(prefix); });
}

}  // namespace

absl::StatusOr<std::vector<std::string>> ListFolder(const std::filesystem::path& folder) {
  std::error_code error;
  std::vector<std::string> names;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    names.push_back(entry->path().filename().string());
  }
  if (error) return absl::ErrnoToStatus(error.value(), folder.string());
  std::sort(names.begin(), names.end());
  return names;
}

absl::StatusOr<std::string> ChooseWeightsFile(std::span<const std::string> names) {
  for (const Container& container : kContainers) {
    std::vector<std::string> found;
    for (const std::string& name : names) {
      if (name == container.usual_name) return name;
      if (name.ends_with(container.suffix) && MayHoldWeights(name)) found.push_back(name);
    }
    if (found.size() == 1) return found[0];
    if (found.size() > 1) {
      return InvalidArgument(
          "there are several weights files and no index of shards (%s); name one with --weights",
          absl::StrJoin(found, ", "));
    }
  }
  return absl::NotFoundError("there are no weights: no .safetensors, .bin, .pt or .pth file");
}

absl::StatusOr<std::vector<std::string>> ListShards(const std::filesystem::path& weights_file) {
  if (weights_file.extension() != ".json") return std::vector{weights_file.filename().string()};
  ASSIGN_OR_RETURN(const Settings index, Settings::Read(weights_file));
  const Settings weight_map = index["weight_map"];
  std::set<std::string> shards;
  for (const std::string& tensor : weight_map.Keys()) {
    const Settings shard = weight_map[tensor];
    if (!IsPlainFileName(*shards.insert(shard.Text()).first)) {
      shard.Refuse("a shard must lie beside its index");
    }
  }
  if (shards.empty()) weight_map.Refuse("it must list the tensors");
  RETURN_IF_ERROR(index.status());
  return std::vector(shards.begin(), shards.end());
}

bool IsPlainFileName(const std::string& name) {
  return !name.empty() && name != "." && name != ".." &&
         name.find_first_of(std::string_view("/\0", 2)) == std::string::npos;
}

std::string SomeNames(std::span<const std::string> names) {
  constexpr size_t kMostListed = 5;
  if (names.size() <= kMostListed) return absl::StrJoin(names, ", ");
  return absl::StrJoin(names.first(kMostListed), ", ") + ", ...";
}

}  // namespace parley
