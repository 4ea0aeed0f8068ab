#include "worker/text/grammar/rules.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "common/status.h"
#include "common/unicode.h"

namespace parley::grammar {
namespace {

// docs/structured.md states it.
constexpr int64_t kMaxStates = 200000;

std::string Escaped(char32_t character) {
  return absl::StrFormat("\\U%08X", static_cast<uint32_t>(character));
}

// `words` are sorted, and share their first `depth` bytes.
std::string Diverge(std::span<const std::string> words, size_t depth, const Divergence& how,
                    Rules& rules) {
  std::vector<std::string> alternatives;
  if (words.empty() || words.front().size() > depth) {
    alternatives.push_back(how.end);
  } else if (how.words_may_go_on) {
    words = words.subspan(1);
  } else {
    return "";
  }
  std::string taken;
  for (const char byte : how.banned) taken += Escaped(byte);
  while (!words.empty()) {
    const size_t next = NextCharacter(words[0], depth);
    const std::string start = words[0].substr(0, next);
    const size_t count = std::ranges::count_if(
        words, [&](const std::string& word) { return word.starts_with(start); });
    taken += Escaped(CharacterAt(start, depth));
    if (how.banned.find(start[depth]) == std::string::npos) {
      const std::string after = Diverge(words.first(count), next, how, rules);
      if (!after.empty()) alternatives.push_back(Literal(start.substr(depth)) + " " + after);
    }
    words = words.subspan(count);
  }
  alternatives.push_back("[^" + taken + "] " + how.rest);
  return rules.AnyOf(std::move(alternatives));
}

}  // namespace

std::string Rules::Add(const std::string& body) {
  if (body.empty()) return "";
  const auto [entry, added] = names_.try_emplace(body);
  if (added) Define(entry->second = Declare(), body);
  return entry->second;
}

std::string Rules::AnyOf(std::vector<std::string> alternatives) {
  std::erase(alternatives, "");
  return Add(absl::StrJoin(alternatives, " | "));
}

absl::StatusOr<std::string> Rules::Once(const std::string& key,
                                        absl::FunctionRef<absl::StatusOr<std::string>()> make) {
  if (const auto found = made_.find(key); found != made_.end()) return found->second;
  ASSIGN_OR_RETURN(std::string rule, make());
  return made_[key] = std::move(rule);
}

std::string Rules::Declare() { return absl::StrFormat("r%d", count_++); }

void Rules::Define(std::string_view name, std::string_view body) {
  text_.append(name).append(" ::= ").append(body).append("\n");
  spent_ += std::ssize(body) / 2;
}

absl::Status Rules::Spend(int64_t states) {
  spent_ += states;
  if (spent_ <= kMaxStates) return absl::OkStatus();
  return InvalidArgument("the grammar is too large: it passes the limit of %d states", kMaxStates);
}

std::string Rules::Finish(std::string_view root) const {
  return absl::StrFormat("%sroot ::= %s\n", text_, root);
}

std::string Literal(std::string_view text) {
  std::string literal = "\"";
  for (const char byte : text) {
    if (byte == '"' || byte == '\\') literal += '\\';
    literal += static_cast<uint8_t>(byte) < 0x20 ? Escaped(byte) : std::string(1, byte);
  }
  return literal + '"';
}

std::string OtherThan(std::vector<std::string> words, const Divergence& how, Rules& rules) {
  std::ranges::sort(words);
  words.erase(std::unique(words.begin(), words.end()), words.end());
  return Diverge(words, 0, how, rules);
}

}  // namespace parley::grammar
