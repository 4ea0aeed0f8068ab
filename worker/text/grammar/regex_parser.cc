#include "worker/text/grammar/regex_parser.h"

#include <algorithm>
#include <charconv>
#include <optional>

#include "absl/strings/ascii.h"
#include "common/status.h"
#include "common/unicode.h"

namespace parley::grammar {
namespace {

using Kind = RegexNode::Kind;

constexpr char32_t kLastCharacter = 0x10FFFF;
constexpr int kMaxNesting = 64;
constexpr int64_t kMaxCount = 1000000;

CharacterSet Normalized(CharacterSet ranges) {
  std::ranges::sort(ranges);
  CharacterSet set;
  for (const auto& range : ranges) {
    if (set.empty() || range.first > set.back().second + 1) set.push_back(range);
    set.back().second = std::max(set.back().second, range.second);
  }
  return set;
}

CharacterSet Only(char32_t character) { return {{character, character}}; }
bool IsSingle(const CharacterSet& set) { return set.size() == 1 && set[0].first == set[0].second; }

// For \d, \w and \s.
std::optional<CharacterSet> NamedSet(char letter) {
  switch (letter) {
    case 'd':
      return CharacterSet{{'0', '9'}};
    case 'w':
      return CharacterSet{{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
    case 's':
      return CharacterSet{{'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},     {0x1680, 0x1680},
                          {0x2000, 0x200A}, {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F},
                          {0x3000, 0x3000}, {0xFEFF, 0xFEFF}};
    default:
      return std::nullopt;
  }
}

class Parser {
 public:
  explicit Parser(std::string_view pattern) : pattern_(pattern), rest_(pattern) {}

  absl::StatusOr<RegexNode> Whole() {
    ASSIGN_OR_RETURN(RegexNode node, Alternatives(0));
    if (!rest_.empty()) return Fault("a \")\" closes no group");
    return node;
  }

 private:
  absl::Status Fault(std::string_view what) const {
    return InvalidArgument("%s, near byte %d", what, pattern_.size() - rest_.size());
  }
  absl::Status Refusal(std::string_view feature) const {
    return Fault(absl::StrFormat("%s cannot be enforced", feature));
  }

  bool Take(std::string_view text) {
    if (!rest_.starts_with(text)) return false;
    rest_.remove_prefix(text.size());
    return true;
  }

  char32_t TakeCharacter() {
    const char32_t character = CharacterAt(rest_, 0);
    rest_.remove_prefix(NextCharacter(rest_, 0));
    return character;
  }

  // Takes exactly `digits`, or as many as there are if that is 0.
  std::optional<uint32_t> TakeNumber(int base, size_t digits = 0) {
    const std::string_view text = digits > 0 ? rest_.substr(0, digits) : rest_;
    uint32_t number = UINT32_MAX;  // It stays so if the number is larger still.
    const size_t used =
        std::from_chars(text.data(), text.data() + text.size(), number, base).ptr - text.data();
    if (used < std::max<size_t>(digits, 1)) return std::nullopt;
    rest_.remove_prefix(used);
    return number;
  }

  absl::StatusOr<RegexNode> Alternatives(int depth) {
    if (depth > kMaxNesting) return Fault(absl::StrFormat("groups nest over %d deep", kMaxNesting));
    RegexNode alternatives = {.kind = Kind::kAlternatives};
    do {
      RegexNode& sequence = alternatives.children.emplace_back();
      while (!rest_.empty() && rest_[0] != '|' && rest_[0] != ')') {
        ASSIGN_OR_RETURN(RegexNode atom, Atom(depth));
        ASSIGN_OR_RETURN(sequence.children.emplace_back(), Quantified(std::move(atom)));
      }
    } while (Take("|"));
    if (alternatives.children.size() == 1) return std::move(alternatives.children[0]);
    return alternatives;
  }

  // A "{" that starts no count is a character.
  std::optional<std::pair<int64_t, int64_t>> TakeCounts() {
    if (Take("*")) return std::pair(0, kUnbounded);
    if (Take("+")) return std::pair(1, kUnbounded);
    if (Take("?")) return std::pair(0, 1);
    const std::string_view start = rest_;
    if (Take("{")) {
      const std::optional<int64_t> min = TakeNumber(10);
      const std::optional<int64_t> max = Take(",") ? std::optional<int64_t>(TakeNumber(10)) : min;
      if ((min || max) && Take("}")) return std::pair(min.value_or(0), max.value_or(kUnbounded));
    }
    rest_ = start;
    return std::nullopt;
  }

  absl::StatusOr<RegexNode> Quantified(RegexNode atom) {
    const auto counts = TakeCounts();
    if (!counts) return atom;
    const auto [min, max] = *counts;
    if (min > max) return Fault("a count's bounds are out of order");
    if ((max == kUnbounded ? min : max) > kMaxCount) {
      return Fault(absl::StrFormat("a count is above %d", kMaxCount));
    }
    if (rest_.starts_with('+')) return Refusal("a possessive quantifier");
    Take("?");  // A lazy quantifier matches the same texts.
    RegexNode repeat = {.kind = Kind::kRepeat, .min = min, .max = max};
    repeat.children.push_back(std::move(atom));
    return repeat;
  }

  absl::StatusOr<RegexNode> Atom(int depth) {
    if (TakeCounts()) return Fault("a quantifier has nothing to repeat");
    if (Take("^") || Take("\\A")) return RegexNode{.kind = Kind::kStart};
    if (Take("$") || Take("\\Z") || Take("\\z")) return RegexNode{.kind = Kind::kEnd};
    if (Take("(")) return Group(depth);
    if (Take("\\b") || Take("\\B")) return Refusal("a word boundary");
    RegexNode node = {.kind = Kind::kCharacter};
    if (Take(".")) {
      node.characters = Complement({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}});
    } else {
      ASSIGN_OR_RETURN(node.characters, Take("[") ? Class() : Member());
    }
    // Surrogates are not text, and xgrammar's literals end at a NUL.
    node.characters = Without(node.characters, {{0, 0}, {0xD800, 0xDFFF}});
    if (node.characters.empty()) return Fault("no character can match");
    return node;
  }

  absl::StatusOr<RegexNode> Group(int depth) {
    if (Take("?=") || Take("?!")) return Refusal("a lookahead");
    if (Take("?<=") || Take("?<!")) return Refusal("a lookbehind");
    if (Take("?<") || Take("?P<")) {
      rest_.remove_prefix(std::min(rest_.find('>'), rest_.size()));
      Take(">");
    } else if (!Take("?:") && Take("?")) {
      return Refusal("a flag or special group");
    }
    ASSIGN_OR_RETURN(RegexNode group, Alternatives(depth + 1));
    if (!Take(")")) return Fault("a group is not closed");
    return group;
  }

  absl::StatusOr<CharacterSet> Class() {
    const bool negated = Take("^");
    CharacterSet ranges;
    while (!Take("]")) {
      if (rest_.empty()) return Fault("a class is not closed");
      if (rest_.starts_with("[:")) return Refusal("a POSIX class");
      ASSIGN_OR_RETURN(CharacterSet member, Member());
      if (IsSingle(member) && rest_.size() > 1 && rest_[1] != ']' && Take("-")) {
        ASSIGN_OR_RETURN(const CharacterSet last, Member());
        if (!IsSingle(last) || last[0].first < member[0].first) return Fault("a range is wrong");
        member[0].second = last[0].first;
      }
      ranges.insert(ranges.end(), member.begin(), member.end());
    }
    return negated ? Complement(Normalized(std::move(ranges))) : Normalized(std::move(ranges));
  }

  // A character or an escape.
  absl::StatusOr<CharacterSet> Member() {
    if (!Take("\\")) return Only(TakeCharacter());
    if (rest_.empty()) return Fault("the pattern ends in a backslash");
    const char letter = rest_[0];
    if (!absl::ascii_isalnum(letter)) return Only(TakeCharacter());
    rest_.remove_prefix(1);
    if (const auto set = NamedSet(absl::ascii_tolower(letter))) {
      return absl::ascii_isupper(letter) ? Complement(*set) : *set;
    }
    if (const size_t index = std::string_view("btnvfr").find(letter); index <= 5) {
      return Only('\b' + index);
    }
    if (letter == 'x' || letter == 'u') {
      const bool braces = Take("{");
      const auto code = TakeNumber(16, braces ? 0 : letter == 'x' ? 2 : 4);
      if (!code || *code > kLastCharacter || (braces && !Take("}"))) {
        return Fault("an escape names no character");
      }
      return Only(*code);
    }
    if (letter == '0') return Only(0);
    if (letter == 'p' || letter == 'P') return Refusal("a Unicode property");
    if (letter == 'k' || absl::ascii_isdigit(letter)) return Refusal("a backreference");
    return Refusal(absl::StrFormat("the escape \\%c", letter));
  }

  const std::string_view pattern_;
  std::string_view rest_;
};

}  // namespace

bool Contains(const CharacterSet& set, char32_t character) {
  const auto range =
      std::ranges::lower_bound(set, character, {}, &CharacterSet::value_type::second);
  return range != set.end() && range->first <= character;
}

CharacterSet Complement(const CharacterSet& set) {
  CharacterSet others;
  char32_t next = 0;
  for (const auto& [first, last] : set) {
    if (first > next) others.emplace_back(next, first - 1);
    next = last + 1;
  }
  if (next <= kLastCharacter) others.emplace_back(next, kLastCharacter);
  return others;
}

CharacterSet Without(const CharacterSet& set, const CharacterSet& removed) {
  CharacterSet outside = Complement(set);
  outside.insert(outside.end(), removed.begin(), removed.end());
  return Complement(Normalized(std::move(outside)));
}

absl::StatusOr<RegexNode> ParseRegex(std::string_view pattern) {
  RETURN_IF_ERROR(CheckUtf8(pattern));
  return Parser(pattern).Whole();
}

}  // namespace parley::grammar
