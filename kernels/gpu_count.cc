#include "kernels/gpu_count.h"

#include <filesystem>
#include <string>

#include "absl/strings/ascii.h"

namespace parley {

int CountGpuDevices() {
  // A container keeps the host's numbers, so its only GPU may be /dev/nvidia5.
  constexpr std::string_view kPrefix = "nvidia";
  int count = 0;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator("/dev", error)) {
    const std::string name = entry.path().filename();
    if (name.starts_with(kPrefix) && absl::ascii_isdigit(name[kPrefix.size()])) ++count;
  }
  return count;
}

}  // namespace parley
