#pragma once

// proto/parley/feed/v1/feed.proto explains them.
namespace parley {

inline constexpr char kFeedHeader[] = "parley-feed";
inline constexpr char kFedHeader[] = "parley-fed";

}  // namespace parley
