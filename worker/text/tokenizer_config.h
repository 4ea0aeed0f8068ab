#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/json.h"
#include "worker/text/added_tokens.h"

namespace parley {

// What the optional files beside a tokenizer say: tokenizer_config.json, and the older
// special_tokens_map.json and added_tokens.json.
struct TokenizerConfig {
  static absl::StatusOr<TokenizerConfig> Read(const std::filesystem::path& folder);

  std::filesystem::path folder;
  std::map<std::string, AddedToken> named_tokens;  // By role, such as "bos_token". No ids.
  std::vector<AddedToken> extra_special_tokens;    // No ids.
  std::vector<AddedToken> added_tokens;
  std::map<std::string, std::string> chat_templates;  // A lone one is called "default".
  // The rest count only where there is no tokenizer.json.
  std::string tokenizer_class;
  std::optional<bool> add_bos_token;
  std::optional<bool> add_prefix_space;
  bool legacy = false;  // SentencePiece's leading space also follows each added token.
};

// Reads a token given as a string or as an object with "content".
AddedToken ReadAddedToken(JsonView json, bool special);

}  // namespace parley
