#include "common/unicode.h"

#include <utf8proc.h>

#include "common/status.h"

namespace parley {
namespace {

// The character's length, or a negative number if it is malformed.
utf8proc_ssize_t Read(std::string_view text, size_t offset, int32_t& character) {
  return utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()) + offset,
                          text.size() - offset, &character);
}

}  // namespace

absl::Status CheckUtf8(std::string_view text) {
  int32_t character = 0;
  for (size_t offset = 0; offset < text.size();) {
    const auto length = (text[offset] & 0x80) == 0 ? 1 : Read(text, offset, character);
    if (length < 0) return InvalidArgument("the text is not UTF-8 at byte %d", offset);
    offset += length;
  }
  return absl::OkStatus();
}

char32_t CharacterAt(std::string_view text, size_t offset) {
  int32_t character = 0;
  Read(text, offset, character);
  return character;
}

std::string ToUtf8(char32_t character) {
  uint8_t bytes[4];
  return {bytes, bytes + utf8proc_encode_char(character, bytes)};
}

bool IsWhiteSpace(char32_t character) {
  if ((character >= '\t' && character <= '\r') || character == 0x85) return true;
  const utf8proc_category_t category = utf8proc_category(character);
  return category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP;
}

bool IsWordCharacter(char32_t character) {
  if (character == 0x200C || character == 0x200D) return true;  // The joiners.
  const utf8proc_category_t category = utf8proc_category(character);
  return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
         category == UTF8PROC_CATEGORY_PC;
}

}  // namespace parley
