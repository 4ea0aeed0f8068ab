#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "absl/status/status.h"

// Apart from CheckUtf8, these take text that is known to be UTF-8.
namespace parley {

absl::Status CheckUtf8(std::string_view text);

inline bool IsContinuationByte(char byte) { return (byte & 0xC0) == 0x80; }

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
