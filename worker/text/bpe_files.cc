// Reads tokenizer.json, and vocab.json with merges.txt.

#include <memory>

#include "common/json.h"
#include "common/status.h"
#include "common/text_file.h"
#include "worker/text/bpe.h"
#include "worker/text/tokenizer_parts.h"

namespace parley {
namespace {

using MergeList = std::vector<std::pair<std::string_view, std::string_view>>;

absl::Status ReadVocabulary(JsonView json, Vocabulary& vocabulary) {
  const auto entries = json.fields();
  if (entries.empty()) return InvalidArgument("the vocabulary is missing or empty");
  vocabulary.Reserve(entries.size());
  for (const auto& [token, id] : entries) {
    RETURN_IF_ERROR(vocabulary.Add(token, id.integer().value_or(-1)));
  }
  return absl::OkStatus();
}

absl::Status AppendMergeLine(std::string_view line, MergeList& merges) {
  const size_t space = line.find(' ');
  if (space == std::string_view::npos) {
    return InvalidArgument("merge %d is not two tokens with a space between", merges.size() + 1);
  }
  merges.emplace_back(line.substr(0, space), line.substr(space + 1));
  return absl::OkStatus();
}

absl::StatusOr<MergeList> ReadMerges(JsonView json) {
  if (!json.is_array()) return InvalidArgument("the merges are missing");
  MergeList merges;
  for (const JsonView merge : json.items()) {
    if (const std::vector<JsonView> pair = merge.items(); pair.size() == 2) {
      merges.emplace_back(pair[0].string().value_or(""), pair[1].string().value_or(""));
    } else {
      RETURN_IF_ERROR(AppendMergeLine(merge.string().value_or(""), merges));
    }
  }
  return merges;
}

absl::Status BuildEncoder(PreTokenizer pre_tokenizer, const BpeOptions& options,
                          const MergeList& merges, TokenizerParts& parts) {
  auto bpe = std::make_shared<Bpe>(parts.vocabulary, options, merges.size());
  for (const auto& [left, right] : merges) {
    RETURN_IF_ERROR(bpe->AddMerge(left, right, parts.identity));
  }
  parts.unknown_id = options.unknown_id;
  parts.encode = [pre_tokenizer = std::move(pre_tokenizer), bpe = std::move(bpe)](
                     std::string_view text, Place place, std::vector<int32_t>& ids) {
    return pre_tokenizer.Split(text, place, [&](std::string_view word) { bpe->Encode(word, ids); });
  };
  return absl::OkStatus();
}

absl::Status ReadModel(JsonView json, PreTokenizer pre_tokenizer, TokenizerParts& parts) {
  // The oldest files name no type.
  const std::string_view type =
      json["type"].string().value_or(json["merges"].is_array() ? "BPE" : "");
  if (type != "BPE") return InvalidArgument("the model \"%s\" is not supported; only BPE is", type);
  for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix", "dropout"}) {
    if (!json[key].string().value_or("").empty() || json[key].number().value_or(0) != 0) {
      return InvalidArgument("the BPE setting \"%s\" is not supported", key);
    }
  }
  RETURN_IF_ERROR(ReadVocabulary(json["vocab"], parts.vocabulary));
  BpeOptions options{.byte_level = pre_tokenizer.byte_level(),
                     .byte_fallback = json["byte_fallback"].boolean().value_or(false),
                     .fuse_unknown = json["fuse_unk"].boolean().value_or(false),
                     .ignore_merges = json["ignore_merges"].boolean().value_or(false)};
  if (const auto unknown = json["unk_token"].string()) {
    options.unknown_id = parts.vocabulary.Find(*unknown);
  }
  parts.identity += absl::StrFormat("%d%d%d%d", options.byte_fallback, options.fuse_unknown,
                                    options.ignore_merges, options.unknown_id.value_or(-1));
  ASSIGN_OR_RETURN(const MergeList merges, ReadMerges(json["merges"]));
  return BuildEncoder(std::move(pre_tokenizer), options, merges, parts);
}

absl::Status ReadDecoder(JsonView json, DecoderRules& rules) {
  const std::string_view type = json["type"].string().value_or("null");
  if (type == "Sequence") {
    for (const JsonView step : json["decoders"].items()) RETURN_IF_ERROR(ReadDecoder(step, rules));
  } else if (type == "ByteLevel") {
    rules.byte_level = true;
  } else if (type == "ByteFallback") {
    rules.byte_fallback = true;
  } else if (type == "Replace" && !json["pattern"]["String"].string().value_or("").empty()) {
    rules.replacements.emplace_back(*json["pattern"]["String"].string(),
                                    json["content"].string().value_or(""));
  } else if (type == "Metaspace") {
    rules.replacements.emplace_back(json["replacement"].string().value_or("▁"), " ");
    rules.drops_leading_space =
        json["prepend_scheme"].string() != "never" && json["add_prefix_space"].boolean() != false;
  } else if (type == "Strip" && json["content"].string() == " " && json["start"].integer() <= 1 &&
             json["stop"].integer() == 0) {
    rules.drops_leading_space = json["start"].integer() == 1;
  } else if (type != "Fuse") {
    return InvalidArgument("the decoder %s is not supported", json.Minified());
  }
  return absl::OkStatus();
}

// Only what comes before the text is taken: a prompt is there to be continued, not ended.
absl::Status ReadPostProcessor(JsonView json, std::vector<int32_t>& start_ids) {
  const std::string_view type = json["type"].string().value_or("");
  if (type == "Sequence") {
    for (const JsonView step : json["processors"].items()) {
      RETURN_IF_ERROR(ReadPostProcessor(step, start_ids));
    }
  } else if (type == "TemplateProcessing") {
    for (const JsonView piece : json["single"].items()) {
      const auto name = piece["SpecialToken"]["id"].string();
      if (!name) break;
      for (const JsonView id : json["special_tokens"][*name]["ids"].items()) {
        start_ids.push_back(id.integer().value_or(-1));
      }
    }
  } else if (type != "ByteLevel" && !json.is_null()) {
    return InvalidArgument("the post-processor \"%s\" is not supported", type);
  }
  return absl::OkStatus();
}

absl::Status ReadComponents(JsonView json, TokenizerParts& parts) {
  PreTokenizer pre_tokenizer;
  RETURN_IF_ERROR(pre_tokenizer.Read(json["pre_tokenizer"]));
  RETURN_IF_ERROR(ReadModel(json["model"], std::move(pre_tokenizer), parts));
  RETURN_IF_ERROR(parts.normalizer.Read(json["normalizer"]));
  RETURN_IF_ERROR(ReadDecoder(json["decoder"], parts.decoder));
  RETURN_IF_ERROR(ReadPostProcessor(json["post_processor"], parts.start_ids));
  for (const JsonView entry : json["added_tokens"].items()) {
    parts.added_tokens.push_back(ReadAddedToken(entry, /*special=*/false));
    parts.added_tokens.back().id = entry["id"].integer().value_or(-1);
  }
  parts.identity += json["normalizer"].Minified() + json["pre_tokenizer"].Minified();
  return absl::OkStatus();
}

absl::Status ReadMergesText(std::string_view text, bool add_prefix_space, TokenizerParts& parts) {
  MergeList merges;
  while (!text.empty()) {
    const std::string_view line = text.substr(0, text.find_first_of("\r\n"));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    if (line.empty() || line.starts_with("#version")) continue;
    RETURN_IF_ERROR(AppendMergeLine(line, merges));
  }
  if (merges.empty()) return InvalidArgument("there are no merges");
  PreTokenizer pre_tokenizer;
  RETURN_IF_ERROR(pre_tokenizer.AddByteLevel(add_prefix_space, /*use_regex=*/true));
  parts.identity += add_prefix_space ? "spaced" : "plain";
  return BuildEncoder(std::move(pre_tokenizer), {.byte_level = true}, merges, parts);
}

}  // namespace

absl::Status ReadTokenizerJson(const std::filesystem::path& path, TokenizerConfig& /*config*/,
                               TokenizerParts& parts) {
  ASSIGN_OR_RETURN(const JsonDocument document, JsonDocument::Read(path));
  return WithContext(ReadComponents(document.root(), parts), path.string());
}

absl::Status ReadVocabAndMerges(const std::filesystem::path& path, TokenizerConfig& config,
                                TokenizerParts& parts) {
  // These files do not say how words are split, so another family's would be silently misread.
  if (!config.tokenizer_class.empty() && !config.tokenizer_class.starts_with("GPT2Tokenizer")) {
    return InvalidArgument("%s: a %s needs its tokenizer.json; only GPT2Tokenizer does without",
                           path.string(), config.tokenizer_class);
  }
  ASSIGN_OR_RETURN(const JsonDocument vocabulary, JsonDocument::Read(path));
  RETURN_IF_ERROR(WithContext(ReadVocabulary(vocabulary.root(), parts.vocabulary), path.string()));
  const std::filesystem::path merges_path = config.folder / "merges.txt";
  ASSIGN_OR_RETURN(const std::string merges, ReadTextFile(merges_path));
  parts.decoder.byte_level = true;
  parts.starts_with_bos = config.add_bos_token.value_or(false);
  return WithContext(ReadMergesText(merges, config.add_prefix_space.value_or(false), parts),
                     merges_path.string());
}

}  // namespace parley
