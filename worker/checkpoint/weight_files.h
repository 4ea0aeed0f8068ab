#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace parley {

absl::StatusOr<std::vector<std::string>> ListFolder(const std::filesystem::path& folder);

// Picks, among a model's files, the one that holds its weights or lists their shards.
absl::StatusOr<std::string> ChooseWeightsFile(std::span<const std::string> names);

// The names of the files, in the folder of `weights_file`, that hold the tensors: those that it
// lists if it is an index, or else its own.
absl::StatusOr<std::vector<std::string>> ListShards(const std::filesystem::path& weights_file);

// Whether `name` can only mean a file directly inside a folder.
bool IsPlainFileName(const std::string& name);

// The first few names, for a message.
std::string SomeNames(std::span<const std::string> names);

}  // namespace parley
