#include "worker/text/added_tokens.h"

#include "common/unicode.h"

namespace parley {
namespace {

uint64_t Edge(uint32_t node, uint8_t byte) { return uint64_t{node} << 8 | byte; }

char32_t CharacterBefore(std::string_view text, size_t offset) {
  return CharacterAt(text, PreviousCharacter(text, offset));
}

bool IsInsideWord(std::string_view text, size_t begin, size_t end) {
  return (begin > 0 && IsWordCharacter(CharacterBefore(text, begin))) ||
         (end < text.size() && IsWordCharacter(CharacterAt(text, end)));
}

}  // namespace

void AddedTokenFinder::Add(const AddedToken& token) {
  if (token.content.empty()) return;
  uint32_t node = 0;
  for (const char byte : token.content) {
    const auto [edge, is_new] = edges_.try_emplace(Edge(node, byte), token_at_node_.size());
    if (is_new) token_at_node_.push_back(-1);
    node = edge->second;
  }
  token_at_node_[node] = tokens_.size();
  tokens_.push_back(token);
  starts_token_[static_cast<uint8_t>(token.content[0])] = true;
  has_special_ |= token.special;
}

const AddedToken* AddedTokenFinder::LongestAt(const MarkedText& text, size_t begin) const {
  const AddedToken* longest = nullptr;
  uint32_t node = 0;
  for (size_t end = begin; end < text.size();) {
    const auto edge = edges_.find(Edge(node, text.str()[end++]));
    if (edge == edges_.end()) break;
    node = edge->second;
    if (token_at_node_[node] < 0) continue;
    const AddedToken& token = tokens_[token_at_node_[node]];
    if (!token.special || !text.Touches(begin, end)) longest = &token;
  }
  return longest;
}

std::optional<AddedTokenFinder::Match> AddedTokenFinder::Find(const MarkedText& text,
                                                              size_t from) const {
  if (tokens_.empty()) return std::nullopt;
  const std::string_view bytes = text.str();
  for (size_t begin = from; begin < bytes.size(); ++begin) {
    if (!starts_token_[static_cast<uint8_t>(bytes[begin])]) continue;
    const AddedToken* token = LongestAt(text, begin);
    if (token == nullptr) continue;
    size_t end = begin + token->content.size();
    if (token->single_word && IsInsideWord(bytes, begin, end)) {
      begin = end - 1;
      continue;
    }
    while (token->lstrip && begin > from && IsWhiteSpace(CharacterBefore(bytes, begin))) {
      begin = PreviousCharacter(bytes, begin);
    }
    while (token->rstrip && end < bytes.size() && IsWhiteSpace(CharacterAt(bytes, end))) {
      end = NextCharacter(bytes, end);
    }
    return Match{begin, end, token->id};
  }
  return std::nullopt;
}

}  // namespace parley
