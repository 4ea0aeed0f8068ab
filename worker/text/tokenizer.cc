#include "worker/text/tokenizer.h"

#include <xxhash.h>

#include <algorithm>
#include <charconv>
#include <map>

#include "absl/strings/str_replace.h"
#include "common/status.h"
#include "common/text_file.h"
#include "common/unicode.h"
#include "worker/text/text_stream.h"
#include "worker/text/tokenizer_parts.h"

namespace parley {
namespace {

namespace fs = std::filesystem;

absl::StatusOr<fs::path> FindTokenizerFile(const fs::path& path) {
  std::error_code error;
  if (!fs::is_directory(path, error)) return path;
  for (const char* name : {"tokenizer.json", "tokenizer.model", "vocab.json"}) {
    if (IsPresent(path / name)) return path / name;
  }
  return Error(absl::StatusCode::kNotFound,
               "%s has no tokenizer.json, tokenizer.model or vocab.json; if the tokenizer lies "
               "elsewhere, name it with --tokenizer",
               path.string());
}

std::string DecodeToken(std::string_view token, const DecoderRules& rules) {
  if (rules.byte_fallback && token.size() == 6 && token.starts_with("<0x")) {
    uint8_t byte = 0;
    std::from_chars(&token[3], &token[5], byte, 16);
    if (token == FallbackToken(byte)) return {static_cast<char>(byte)};
  }
  std::string bytes =
      (rules.byte_level ? ReadSpelledBytes(token) : std::nullopt).value_or(std::string(token));
  for (const auto& [from, to] : rules.replacements) absl::StrReplaceAll({{from, to}}, &bytes);
  return bytes;
}

// Calls `on_text(begin, end)` for each stretch between the tokens, which go to `ids`.
template <typename OnText>
absl::Status SplitAtTokens(const AddedTokenFinder& finder, const MarkedText& text,
                           std::vector<int32_t>& ids, const OnText& on_text) {
  size_t begin = 0;
  while (const auto match = finder.Find(text, begin)) {
    if (match->begin > begin) RETURN_IF_ERROR(on_text(begin, match->begin));
    ids.push_back(match->id);
    begin = match->end;
  }
  return begin < text.size() ? on_text(begin, text.size()) : absl::OkStatus();
}

}  // namespace

class Tokenizer::Impl {
 public:
  absl::Status Load(const fs::path& file);
  absl::StatusOr<Encoding> Encode(const MarkedText& text, Place first,
                                  const Encoding* previous) const;

  std::optional<int32_t> NamedId(const std::string& name) const {
    const auto token = config.named_tokens.find(name);
    return token == config.named_tokens.end() ? std::nullopt
                                              : parts.vocabulary.Find(token->second.content);
  }

  TokenizerConfig config;
  TokenizerParts parts;
  std::vector<std::string> bytes;  // By id.
  std::vector<bool> special;
  std::string fingerprint;

 private:
  absl::StatusOr<std::map<int32_t, AddedToken>> GatherAddedTokens();
  void SetFingerprint();
  absl::Status EncodePiece(MarkedText text, Place place, std::vector<int32_t>& ids) const;
  absl::Status EncodePlain(std::string_view text, Place place, std::vector<int32_t>& ids) const;

  AddedTokenFinder raw_tokens_, normalized_tokens_;
};

// The settings override the tokenizer's file, and may name tokens that it lacks.
absl::StatusOr<std::map<int32_t, AddedToken>> Tokenizer::Impl::GatherAddedTokens() {
  std::map<int32_t, AddedToken> added;
  for (const auto* list : {&parts.added_tokens, &config.added_tokens}) {
    for (AddedToken token : *list) {
      token.id = parts.vocabulary.Find(token.content).value_or(token.id);
      RETURN_IF_ERROR(parts.vocabulary.Add(token.content, token.id));
      token.special |= added[token.id].special;
      added[token.id] = token;
    }
  }
  const auto require = [&](AddedToken token, bool named) {
    token.id = parts.vocabulary.Find(token.content).value_or(parts.vocabulary.size());
    added.emplace(token.id, token).first->second.special |= named;
    return parts.vocabulary.Add(token.content, token.id);
  };
  for (const auto& [name, token] : config.named_tokens) RETURN_IF_ERROR(require(token, true));
  for (const auto& token : config.extra_special_tokens) RETURN_IF_ERROR(require(token, false));
  return added;
}

absl::Status Tokenizer::Impl::Load(const fs::path& file) {
  ASSIGN_OR_RETURN(config, TokenizerConfig::Read(file.parent_path()));
  const auto read = file.filename() == "vocab.json" ? ReadVocabAndMerges
                    : file.extension() == ".json"   ? ReadTokenizerJson
                                                    : ReadSentencePiece;
  RETURN_IF_ERROR(read(file, config, parts));
  // GPT-2's files leave its one special token to a default.
  if (const std::string end = "<|endoftext|>";
      config.named_tokens.empty() && parts.vocabulary.Find(end)) {
    for (const char* name : {"bos_token", "eos_token", "unk_token"}) {
      config.named_tokens[name] = {.content = end, .special = true};
    }
  }
  const int32_t base_size = parts.vocabulary.size();
  auto added = GatherAddedTokens();
  RETURN_IF_ERROR(WithContext(added.status(), file.string()));

  DecoderRules added_rules = parts.decoder;
  added_rules.byte_level = false;  // An added token is written as it reads.
  bytes.reserve(parts.vocabulary.size());
  for (int32_t id = 0; id < parts.vocabulary.size(); ++id) {
    bytes.push_back(
        DecodeToken(parts.vocabulary[id], id < base_size ? parts.decoder : added_rules));
  }
  special.resize(bytes.size());
  for (auto& [id, token] : *added) {
    special[id] = token.special;
    parts.identity += absl::StrFormat("%d:%d%d%d%d%d,", id, token.special, token.normalized,
                                      token.single_word, token.lstrip, token.rstrip);
    if (token.normalized) {
      token.content = parts.normalizer.Apply(MarkedText(token.content), /*prepend=*/true).str();
      // It stands for the text that it matched, which may include a space.
      if (!token.special && id >= base_size) bytes[id] = DecodeToken(token.content, added_rules);
    }
    (token.normalized ? normalized_tokens_ : raw_tokens_).Add(token);
  }
  if (const auto bos = NamedId("bos_token"); bos && parts.starts_with_bos) parts.start_ids = {*bos};
  for (const int32_t id : parts.start_ids) {
    if (id < 0 || id >= parts.vocabulary.size()) {
      return InvalidArgument("%s: the post-processor's token %d is unknown", file.string(), id);
    }
  }
  SetFingerprint();
  return absl::OkStatus();
}

void Tokenizer::Impl::SetFingerprint() {
  std::string identity = std::move(parts.identity);
  for (const int32_t id : parts.start_ids) identity += absl::StrFormat("%d,", id);
  identity += parts.decoder.drops_leading_space ? '1' : '0';
  for (int32_t id = 0; id < parts.vocabulary.size(); ++id) {
    identity.append(parts.vocabulary[id]).append("\xFF").append(bytes[id]).append("\xFF");
  }
  const XXH128_hash_t hash = XXH3_128bits(identity.data(), identity.size());
  fingerprint = absl::StrFormat("%016x%016x", hash.high64, hash.low64);
}

// Some vocabularies can also reach a special token through their merges. It is spelled out then.
absl::Status Tokenizer::Impl::EncodePlain(std::string_view text, Place place,
                                          std::vector<int32_t>& ids) const {
  const size_t start = ids.size();
  RETURN_IF_ERROR(parts.encode(text, place, ids));
  const auto is_forged = [&](int32_t id) { return special[id] && id != parts.unknown_id; };
  const std::vector<int32_t> rest(std::find_if(ids.begin() + start, ids.end(), is_forged),
                                  ids.end());
  ids.resize(ids.size() - rest.size());
  for (const int32_t id : rest) {
    const std::string_view token = bytes[id];
    if (!is_forged(id) || !CheckUtf8(token).ok()) {
      ids.push_back(id);
      continue;
    }
    for (size_t i = 0; i < token.size(); i = NextCharacter(token, i)) {
      const std::string_view character = token.substr(i, NextCharacter(token, i) - i);
      RETURN_IF_ERROR(parts.encode(character, Place::kContinuation, ids));
    }
  }
  return absl::OkStatus();
}

absl::Status Tokenizer::Impl::EncodePiece(MarkedText text, Place place,
                                          std::vector<int32_t>& ids) const {
  RETURN_IF_ERROR(CheckUtf8(text.str()));
  text = parts.normalizer.Apply(std::move(text), place != Place::kContinuation);
  return SplitAtTokens(normalized_tokens_, text, ids, [&](size_t begin, size_t end) {
    return EncodePlain(std::string_view(text.str()).substr(begin, end - begin),
                       begin == 0 ? place : Place::kInside, ids);
  });
}

absl::StatusOr<Encoding> Tokenizer::Impl::Encode(const MarkedText& text, Place first,
                                                 const Encoding* previous) const {
  // A piece's ids depend only on its bytes and on whether it comes first, unless special tokens
  // are still to be found in it. Then its marks count too.
  const bool marks_matter = normalized_tokens_.has_special();
  const std::string_view all = text.str();
  Encoding out;
  const auto reuse = [&](size_t begin, std::string_view piece) {
    if (previous == nullptr || out.pieces.size() >= previous->pieces.size()) return false;
    const Encoding::Piece& old = previous->pieces[out.pieces.size()];
    if ((old.begin == 0) != (begin == 0) ||
        std::string_view(previous->text).substr(old.begin, old.end - old.begin) != piece) {
      return false;
    }
    out.ids.insert(out.ids.end(), previous->ids.begin() + old.first_id,
                   previous->ids.begin() + old.end_id);
    return true;
  };
  RETURN_IF_ERROR(SplitAtTokens(raw_tokens_, text, out.ids, [&](size_t begin, size_t end) {
    const std::string_view piece = all.substr(begin, end - begin);
    const Place place = begin == 0 ? first : Place::kInside;
    if (marks_matter) return EncodePiece(text.Slice(begin, end), place, out.ids);
    const size_t first_id = out.ids.size();
    if (!reuse(begin, piece)) {
      RETURN_IF_ERROR(EncodePiece(MarkedText(std::string(piece)), place, out.ids));
    }
    out.pieces.push_back({begin, end, first_id, out.ids.size()});
    return absl::OkStatus();
  }));
  return out;
}

Tokenizer::Tokenizer(std::unique_ptr<const Impl> impl) : impl_(std::move(impl)) {}
Tokenizer::~Tokenizer() = default;

absl::StatusOr<std::unique_ptr<const Tokenizer>> Tokenizer::Load(const fs::path& path) {
  ASSIGN_OR_RETURN(const fs::path file, FindTokenizerFile(path));
  auto impl = std::make_unique<Impl>();
  RETURN_IF_ERROR(impl->Load(file));
  return std::unique_ptr<const Tokenizer>(new Tokenizer(std::move(impl)));
}

absl::StatusOr<std::vector<int32_t>> Tokenizer::Encode(std::string_view text,
                                                       TextPosition position) const {
  const bool at_start = position == TextPosition::kStart;
  ASSIGN_OR_RETURN(Encoding encoding,
                   impl_->Encode(MarkedText(std::string(text)),
                                 at_start ? Place::kStart : Place::kContinuation, nullptr));
  std::vector<int32_t> ids = std::move(encoding.ids);
  const std::vector<int32_t>& start = impl_->parts.start_ids;
  if (at_start &&
      (ids.size() < start.size() || !std::equal(start.begin(), start.end(), ids.begin()))) {
    ids.insert(ids.begin(), start.begin(), start.end());
  }
  return ids;
}

absl::StatusOr<Encoding> Tokenizer::EncodeMarked(const MarkedText& text,
                                                 const Encoding* previous) const {
  ASSIGN_OR_RETURN(Encoding encoding, impl_->Encode(text, Place::kStart, previous));
  encoding.text = text.str();
  return encoding;
}

std::string Tokenizer::Decode(std::span<const int32_t> ids, TextPosition position) const {
  TextStream stream(*this, position);
  std::string text;
  for (const int32_t id : ids) stream.Push(id, text);
  stream.Finish(text);
  return text;
}

std::string_view Tokenizer::Bytes(int32_t id) const {
  return id >= 0 && id < size() ? impl_->bytes[id] : std::string_view();
}
bool Tokenizer::IsSpecial(int32_t id) const { return id >= 0 && id < size() && impl_->special[id]; }
std::optional<int32_t> Tokenizer::Find(std::string_view token) const {
  return impl_->parts.vocabulary.Find(token);
}
int Tokenizer::size() const { return impl_->bytes.size(); }
std::optional<int32_t> Tokenizer::bos_id() const { return impl_->NamedId("bos_token"); }
std::optional<int32_t> Tokenizer::eos_id() const { return impl_->NamedId("eos_token"); }
bool Tokenizer::drops_leading_space() const { return impl_->parts.decoder.drops_leading_space; }
const std::string& Tokenizer::fingerprint() const { return impl_->fingerprint; }
const TokenizerConfig& Tokenizer::config() const { return impl_->config; }

}  // namespace parley
