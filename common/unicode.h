#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <string_view>

#include "absl/status/status.h"

// Apart from the first two, these take text that is known to be UTF-8.
namespace parley {

absl::Status CheckUtf8(std::string_view text);

inline std::string_view WithoutByteOrderMark(std::string_view text) {
  return text.substr(text.starts_with("\xEF\xBB\xBF") ? 3 : 0);
}

inline bool IsContinuationByte(char byte) { return (byte & 0xC0) == 0x80; }

inline size_t CountCharacters(std::string_view text) {
  return text.size() - std::ranges::count_if(text, IsContinuationByte);
}

// For messages: whole characters up to `max_bytes`, and "..." if there were more.
inline std::string Shortened(std::string_view text, size_t max_bytes) {
  if (text.size() <= max_bytes) return std::string(text);
  while (max_bytes > 0 && IsContinuationByte(text[max_bytes])) --max_bytes;
  return std::string(text.substr(0, max_bytes)) + "...";
}

// The end of the character that starts at `offset`.
inline size_t NextCharacter(std::string_view text, size_t offset) {
  do ++offset;
  while (offset < text.size() && IsContinuationByte(text[offset]));
  return offset;
}

// The start of the character that ends at `offset`.
inline size_t PreviousCharacter(std::string_view text, size_t offset) {
  do --offset;
  while (offset > 0 && IsContinuationByte(text[offset]));
  return offset;
}

char32_t CharacterAt(std::string_view text, size_t offset);
std::string ToUtf8(char32_t character);

// Unicode's White_Space property.
bool IsWhiteSpace(char32_t character);
// A letter, mark, digit or connector.
bool IsWordCharacter(char32_t character);

}  // namespace parley
