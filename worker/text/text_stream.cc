#include "worker/text/text_stream.h"

#include <utf8proc.h>

#include <algorithm>
#include <utility>

#include "common/unicode.h"

namespace parley {

TextStream::TextStream(const Tokenizer& tokenizer, TextPosition position,
                       std::span<const std::string> stop_strings, std::vector<int32_t> shown)
    : tokenizer_(&tokenizer),
      shown_(std::move(shown)),
      drop_space_(position == TextPosition::kStart && tokenizer.drops_leading_space()) {
  for (const std::string& text : stop_strings) {
    // Whole characters can never equal one that is not UTF-8.
    if (text.empty() || !CheckUtf8(text).ok()) continue;
    Stop stop{text, std::vector<uint32_t>(text.size())};
    for (uint32_t i = 1, border = 0; i < text.size(); ++i) {
      while (border > 0 && text[i] != text[border]) border = stop.fallback[border - 1];
      if (text[i] == text[border]) ++border;
      stop.fallback[i] = border;
    }
    stops_.push_back(std::move(stop));
  }
}

bool TextStream::Push(int32_t id, std::string& out) {
  if (stopped_) return false;
  std::string_view bytes = tokenizer_->Bytes(id);
  if (bytes.empty() || (tokenizer_->IsSpecial(id) && std::ranges::count(shown_, id) == 0))
    return true;
  if (drop_space_ && bytes.front() == ' ') bytes.remove_prefix(1);
  drop_space_ = false;
  partial_ += bytes;
  TakeCharacters(/*at_end=*/false);
  size_t keep = 0;
  for (const Stop& stop : stops_) keep = std::max(keep, stop.matched);
  Release(stopped_ ? 0 : keep, out);
  return !stopped_;
}

void TextStream::Finish(std::string& out) {
  TakeCharacters(/*at_end=*/true);
  Release(0, out);
}

void TextStream::TakeCharacters(bool at_end) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(partial_.data());
  size_t begin = 0;
  while (begin < partial_.size()) {
    const size_t length = std::max<size_t>(utf8proc_utf8class[bytes[begin]], 1);
    const size_t end = std::min(NextCharacter(partial_, begin), begin + length);
    if (end < begin + length && end == partial_.size() && !at_end) break;
    int32_t character = 0;
    const bool valid = utf8proc_iterate(bytes + begin, end - begin, &character) > 0;
    Match(valid ? std::string_view(partial_).substr(begin, end - begin) : "\uFFFD");
    begin = end;
  }
  partial_.erase(0, begin);
}

// The first stop string to be completed wins, so how the text was cut into tokens never matters.
void TextStream::Match(std::string_view text) {
  for (const char byte : text) {
    if (stopped_) return;
    held_ += byte;
    size_t longest = 0;
    for (Stop& stop : stops_) {
      while (stop.matched > 0 && stop.text[stop.matched] != byte) {
        stop.matched = stop.fallback[stop.matched - 1];
      }
      if (stop.text[stop.matched] == byte) ++stop.matched;
      if (stop.matched == stop.text.size()) longest = std::max(longest, stop.matched);
    }
    if (longest > 0) {
      held_.resize(held_.size() - longest);
      stopped_ = true;
    }
  }
}

void TextStream::Release(size_t keep, std::string& out) {
  const size_t count = held_.size() - std::min(keep, held_.size());
  out.append(held_, 0, count);
  held_.erase(0, count);
}

}  // namespace parley
