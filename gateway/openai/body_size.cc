#include "gateway/openai/body_size.h"

namespace parley::openai {

RequestSize MeasureJson(std::string_view text) {
  RequestSize size;
  char last = ',';  // The last byte that is no white space.
  for (size_t at = 0; at < text.size(); ++at) {
    const char byte = text[at];
    if (static_cast<unsigned char>(byte) <= ' ') continue;
    if (byte == '"') {
      for (++at; at < text.size() && text[at] != '"';) at += text[at] == '\\' ? 2 : 1;
    }
    if (byte == '"' || byte == '[' || byte == '{') {
      ++size.entries;
    } else if (byte != ']' && (last == ',' || last == '[' || last == ':')) {
      ++size.numbers;
    }
    last = byte;
  }
  return size;
}

}  // namespace parley::openai
