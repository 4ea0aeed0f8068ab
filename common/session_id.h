#pragma once

#include <string_view>

namespace parley {

// Only the ids of forks have it.
inline constexpr char kForkSeparator = '~';

// What a session's id shares with those of its forks. Gateways route by it, so they share their KV.
inline std::string_view RootSessionId(std::string_view id) {
  return id.substr(0, id.find(kForkSeparator));
}

}  // namespace parley
