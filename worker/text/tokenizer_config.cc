#include "worker/text/tokenizer_config.h"

#include <charconv>

#include "common/status.h"
#include "common/text_file.h"

namespace parley {
namespace {

absl::StatusOr<JsonDocument> ReadIfPresent(const std::filesystem::path& path) {
  return IsPresent(path) ? JsonDocument::Read(path) : JsonDocument();
}

void ReadSpecialTokens(JsonView json, TokenizerConfig& config) {
  const auto read_named = [&](std::string_view name, JsonView value) {
    AddedToken token = ReadAddedToken(value, /*special=*/true);
    if (!token.content.empty()) config.named_tokens[std::string(name)] = std::move(token);
  };
  for (const auto& [key, value] : json.fields()) {
    if (key.ends_with("_token")) read_named(key, value);
    if (key != "additional_special_tokens" && key != "extra_special_tokens") continue;
    for (const auto& [name, token] : value.fields()) read_named(name, token);
    for (const JsonView token : value.items()) {
      config.extra_special_tokens.push_back(ReadAddedToken(token, /*special=*/true));
    }
  }
}

void ReadChatTemplates(JsonView json, TokenizerConfig& config) {
  if (json.string()) config.chat_templates["default"] = *json.string();
  for (const JsonView entry : json.items()) {
    config.chat_templates.emplace(entry["name"].string().value_or(""),
                                  entry["template"].string().value_or(""));
  }
  for (const auto& [name, source] : json.fields()) {
    config.chat_templates.emplace(name, source.string().value_or(""));
  }
}

}  // namespace

AddedToken ReadAddedToken(JsonView json, bool special) {
  special = special || json["special"].boolean().value_or(false);
  return {.content = std::string(json.string().value_or(json["content"].string().value_or(""))),
          .special = special,
          .normalized = json["normalized"].boolean().value_or(!special),
          .single_word = json["single_word"].boolean().value_or(false),
          .lstrip = json["lstrip"].boolean().value_or(false),
          .rstrip = json["rstrip"].boolean().value_or(false)};
}

absl::StatusOr<TokenizerConfig> TokenizerConfig::Read(const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(const JsonDocument document, ReadIfPresent(folder / "tokenizer_config.json"));
  const JsonView json = document.root();
  TokenizerConfig config{
      .folder = folder,
      .tokenizer_class = std::string(json["tokenizer_class"].string().value_or("")),
      .add_bos_token = json["add_bos_token"].boolean(),
      .add_prefix_space = json["add_prefix_space"].boolean(),
      .legacy = json["legacy"].boolean().value_or(false)};
  ReadSpecialTokens(json, config);
  ReadChatTemplates(json["chat_template"], config);
  for (const auto& [id, value] : json["added_tokens_decoder"].fields()) {
    AddedToken& token = config.added_tokens.emplace_back(ReadAddedToken(value, false));
    std::from_chars(id.data(), id.data() + id.size(), token.id);
  }
  if (!json["added_tokens_decoder"].is_null()) return config;

  ASSIGN_OR_RETURN(const JsonDocument special, ReadIfPresent(folder / "special_tokens_map.json"));
  ReadSpecialTokens(special.root(), config);
  if (IsPresent(folder / "tokenizer.json")) return config;  // It lists them, with their flags.
  ASSIGN_OR_RETURN(const JsonDocument added, ReadIfPresent(folder / "added_tokens.json"));
  for (const auto& [content, id] : added.root().fields()) {
    AddedToken token{.content = std::string(content),
                     .id = static_cast<int32_t>(id.integer().value_or(-1))};
    for (const AddedToken& extra : config.extra_special_tokens) {
      token.special |= extra.content == content;
    }
    config.added_tokens.push_back(std::move(token));
  }
  return config;
}

}  // namespace parley
