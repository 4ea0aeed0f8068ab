#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"

namespace parley {

absl::StatusOr<std::string> ReadWholeFile(const std::filesystem::path& path);

// A UTF-8 file, without its byte order mark.
absl::StatusOr<std::string> ReadTextFile(const std::filesystem::path& path);

// The same for a small file of ASCII settings, whose comments may be in any 8-bit encoding.
absl::StatusOr<std::string> ReadSettingsFile(const std::filesystem::path& path);

// True for a broken link too, so that reading it names the fault.
bool IsPresent(const std::filesystem::path& path);

}  // namespace parley
