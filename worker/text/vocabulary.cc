#include "worker/text/vocabulary.h"

#include <array>

#include "common/status.h"
#include "common/unicode.h"

namespace parley {
namespace {

// Printable Latin-1 stands for itself; the other bytes take U+0100 onwards, in order.
struct ByteAlphabet {
  ByteAlphabet() {
    byte_of.fill(-1);
    char32_t next = 0x100;
    for (int byte = 0; byte < 256; ++byte) {
      const bool printable = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      const char32_t character = printable ? byte : next++;
      spelling[byte] = ToUtf8(character);
      byte_of[character] = byte;
    }
  }

  std::array<std::string, 256> spelling;
  std::array<int16_t, 0x200> byte_of;
};

const ByteAlphabet& Alphabet() {
  static const auto* const alphabet = new ByteAlphabet;
  return *alphabet;
}

}  // namespace

absl::Status Vocabulary::Add(std::string_view token, int64_t id) {
  if (id < 0 || id >= kMaxSize) {
    return InvalidArgument("the token \"%s\" needs an id from 0 to %d", token, kMaxSize - 1);
  }
  if (id >= size()) tokens_.resize(id + 1);
  tokens_[id] = storage_.emplace_back(token);
  ids_[tokens_[id]] = id;
  return absl::OkStatus();
}

const std::string& SpellByte(uint8_t byte) { return Alphabet().spelling[byte]; }

std::optional<std::string> ReadSpelledBytes(std::string_view token) {
  const auto& byte_of = Alphabet().byte_of;
  std::string bytes;
  for (size_t i = 0; i < token.size(); i = NextCharacter(token, i)) {
    const char32_t character = CharacterAt(token, i);
    if (character >= byte_of.size() || byte_of[character] < 0) return std::nullopt;
    bytes += static_cast<char>(byte_of[character]);
  }
  return bytes;
}

std::string FallbackToken(uint8_t byte) { return absl::StrFormat("<0x%02X>", byte); }

}  // namespace parley
