#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "common/json.h"
#include "worker/checkpoint/settings.h"

namespace parley {

// How PEFT starts the names of its tensors.
inline constexpr char kPeftPrefix[] = "base_model.model.";

// An adapter_config.json.
struct PeftConfig {
  static absl::StatusOr<PeftConfig> Read(const std::filesystem::path& file);

  // A setting as JSON spells it, for those of several types. "null" if it is absent.
  std::string Spelled(std::string_view key) const;

  // PEFT gains settings with each release, and they are off when null, false or empty. Refuses any
  // that is on, unless it is `known` or common to all methods.
  void RefuseOthers(std::span<const std::string_view> known) const;

  Settings json;
  JsonDocument in_order;  // Among patterns, the first in the file wins.
};

}  // namespace parley
