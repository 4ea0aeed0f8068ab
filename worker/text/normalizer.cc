#include "worker/text/normalizer.h"

#include <utf8proc.h>

#include <algorithm>
#include <map>

#include "common/status.h"
#include "common/unicode.h"

namespace parley {
namespace {

bool IsAscii(char byte) { return (byte & 0x80) == 0; }

int CombiningClass(int32_t character) { return utf8proc_get_property(character)->combining_class; }

// utf8proc_map would do all this, but it orders a run of combining marks in quadratic time.
std::string_view Compose(std::string_view text, bool compatible, std::vector<int32_t>& buffer) {
  const auto options = static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE |
                                                      (compatible ? UTF8PROC_COMPAT : 0));
  buffer.clear();
  for (size_t i = 0; i < text.size(); i = NextCharacter(text, i)) {
    int32_t parts[32];  // The longest decomposition has 18.
    int unused = 0;
    const auto count = utf8proc_decompose_char(CharacterAt(text, i), parts, 32, options, &unused);
    buffer.insert(buffer.end(), parts, parts + count);
  }
  for (auto run = buffer.begin(); run != buffer.end();) {
    run = std::find_if(run, buffer.end(), CombiningClass);
    const auto end = std::find_if_not(run, buffer.end(), CombiningClass);
    if (end - run > 1) {
      std::multimap<int, int32_t> by_class;  // Equal classes keep their order.
      for (auto at = run; at != end; ++at) by_class.emplace(CombiningClass(*at), *at);
      for (const auto& entry : by_class) *run++ = entry.second;
    }
    run = end;
  }
  buffer.push_back(0);  // Room for the terminator that is written.
  const size_t size = utf8proc_reencode(buffer.data(), buffer.size() - 1, options);
  return {reinterpret_cast<const char*>(buffer.data()), size};
}

// ASCII is already normal, so only the other runs are composed, each with the character before.
MarkedText Compose(const MarkedText& text, bool compatible) {
  const std::string_view bytes = text.str();
  MarkedText out;
  std::vector<int32_t> buffer;
  size_t copied = 0;
  for (auto at = bytes.begin(); (at = std::find_if_not(at, bytes.end(), IsAscii)) != bytes.end();) {
    size_t begin = std::max<size_t>(at - bytes.begin(), 1) - 1;
    at = std::find_if(at, bytes.end(), IsAscii);
    const size_t end = at - bytes.begin();
    std::string_view composed = Compose(bytes.substr(begin, end - begin), compatible, buffer);
    if (composed == bytes.substr(begin, end - begin)) continue;
    if (IsAscii(bytes[begin]) && composed[0] == bytes[begin]) {  // It keeps its own mark.
      composed.remove_prefix(1);
      ++begin;
    }
    out.Append(text, copied, begin);
    out.Append(composed, text.Touches(begin, end));
    copied = end;
  }
  out.Append(text, copied, bytes.size());
  return out;
}

MarkedText Replace(const MarkedText& text, std::string_view from, std::string_view to) {
  MarkedText out;
  size_t copied = 0;
  for (size_t at; (at = text.str().find(from, copied)) != std::string::npos;) {
    out.Append(text, copied, at);
    copied = at + from.size();
    // A normalized token begins with the space before it, which may well be the caller's.
    out.Append(to, from != " " && text.Touches(at, copied));
  }
  out.Append(text, copied, text.size());
  return out;
}

}  // namespace

absl::Status Normalizer::Read(JsonView json) {
  if (json.is_null()) return absl::OkStatus();
  const std::string_view type = json["type"].string().value_or("");
  if (type == "Sequence") {
    for (const JsonView step : json["normalizers"].items()) RETURN_IF_ERROR(Read(step));
  } else if (type == "NFC" || type == "NFKC") {
    steps_.push_back({type == "NFC" ? Kind::kNfc : Kind::kNfkc});
  } else if (type == "Prepend") {
    steps_.push_back({Kind::kPrepend, "", std::string(json["prepend"].string().value_or(""))});
  } else if (type == "Replace") {
    const std::string from(json["pattern"]["String"].string().value_or(""));
    if (from.empty()) return InvalidArgument("the normalizer Replace needs a String pattern");
    steps_.push_back({Kind::kReplace, from, std::string(json["content"].string().value_or(""))});
  } else {
    return InvalidArgument("the normalizer \"%s\" is not supported", type);
  }
  return absl::OkStatus();
}

MarkedText Normalizer::Apply(MarkedText text, bool prepend) const {
  for (const Step& step : steps_) {
    if (step.kind == Kind::kReplace) {
      text = Replace(text, step.from, step.to);
    } else if (step.kind != Kind::kPrepend) {
      text = Compose(text, step.kind == Kind::kNfkc);
    } else if (prepend && text.size() > 0) {
      MarkedText longer(step.to);
      longer.Append(text);
      text = std::move(longer);
    }
  }
  return text;
}

}  // namespace parley
