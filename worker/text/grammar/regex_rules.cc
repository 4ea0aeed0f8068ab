#include "worker/text/grammar/regex_rules.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "common/status.h"

namespace parley::grammar {
namespace {

using Kind = RegexNode::Kind;

int64_t Capped(int64_t value) { return std::min(value, kUnbounded); }

RegexNode& Edge(RegexNode& sequence, Kind anchor) {
  return anchor == Kind::kStart ? sequence.children.front() : sequence.children.back();
}

// Whether some way through `node` has the anchor at that anchor's edge.
bool IsAnchored(RegexNode& node, Kind anchor) {
  if (node.kind == Kind::kAlternatives) {
    return std::ranges::any_of(node.children, [&](RegexNode& n) { return IsAnchored(n, anchor); });
  }
  if (node.kind != Kind::kSequence) return node.kind == anchor;
  return !node.children.empty() && IsAnchored(Edge(node, anchor), anchor);
}

// Removes the anchors at one edge, and puts `padding` where there is none.
void ResolveAnchors(RegexNode& node, Kind anchor, const RegexNode& padding) {
  if (!IsAnchored(node, anchor)) {
    if (node.kind != Kind::kSequence) node = {.children = {std::move(node)}};
    std::vector<RegexNode>& parts = node.children;
    parts.insert(anchor == Kind::kStart ? parts.begin() : parts.end(), padding);
  } else if (node.kind == Kind::kAlternatives) {
    for (RegexNode& child : node.children) ResolveAnchors(child, anchor, padding);
  } else if (node.kind == Kind::kSequence) {
    ResolveAnchors(Edge(node, anchor), anchor, padding);
  } else {
    node = {};
  }
}

Count Length(const RegexNode& node) {
  if (node.kind == Kind::kCharacter) return {1, 1};
  Count length = {node.kind == Kind::kAlternatives ? kUnbounded : 0, 0};
  for (const RegexNode& child : node.children) {
    const Count part = Length(child);
    if (node.kind == Kind::kAlternatives) {
      length = {std::min(length.min, part.min), std::max(length.max, part.max)};
    } else if (node.kind == Kind::kRepeat) {
      length = {Capped(part.min * node.min), Capped(part.max * node.max)};
    } else {
      length = {Capped(length.min + part.min), Capped(length.max + part.max)};
    }
  }
  return length;
}

// These two narrow the repeats in `node` towards a length. They may fall short of it.
void Shorten(RegexNode& node, int64_t max) {
  const Count length = Length(node);
  if (length.max <= max || length.min > max) return;
  if (node.kind == Kind::kAlternatives) {
    std::erase_if(node.children, [&](const RegexNode& child) { return Length(child).min > max; });
    for (RegexNode& child : node.children) Shorten(child, max);
  } else if (node.kind == Kind::kRepeat) {
    const int64_t each = Length(node.children[0]).max;
    if (each < kUnbounded && max / each >= node.min) {
      node.max = max / each;
    } else if (node.max < kUnbounded) {
      Shorten(node.children[0], max / node.max);
    }
  } else {
    // The parts share the room evenly, and what one cannot use goes to the others.
    std::vector<std::pair<int64_t, RegexNode*>> parts;
    for (RegexNode& child : node.children) {
      const Count part = Length(child);
      parts.emplace_back(part.max - part.min, &child);
    }
    std::ranges::sort(parts);
    int64_t room = max - length.min;
    int64_t left = std::ssize(parts);
    for (const auto& [slack, child] : parts) {
      const int64_t share = std::min(slack, room / left--);
      Shorten(*child, Length(*child).min + share);
      room -= share;
    }
  }
}

void Lengthen(RegexNode& node, int64_t min) {
  if (Length(node).min >= min) return;
  if (node.kind == Kind::kRepeat) {
    const int64_t each = std::max<int64_t>(Length(node.children[0]).min, 1);
    node.min = std::min(node.max, (min + each - 1) / each);
    return;
  }
  int64_t lacking = min - Length(node).min;
  for (auto child = node.children.rbegin(); child != node.children.rend(); ++child) {
    const int64_t before = Length(*child).min;
    Lengthen(*child, node.kind == Kind::kAlternatives ? min : before + lacking);
    lacking -= Length(*child).min - before;
  }
}

int64_t States(const RegexNode& node) {
  int64_t states = std::ssize(node.characters);
  for (const RegexNode& child : node.children) states = Capped(states + States(child));
  if (node.kind != Kind::kRepeat) return states + 1;
  const int64_t copies = std::max<int64_t>(node.max == kUnbounded ? node.min + 1 : node.max, 1);
  states = Capped(states * copies);
  // Copies that may be empty are all entered at once, and each is checked against all later ones.
  return Length(node.children[0]).min == 0 ? Capped(states * Capped(copies * copies)) : states;
}

std::string PrintCharacter(char32_t character) {
  if (character < 0x80 && absl::ascii_isalnum(character)) return {static_cast<char>(character)};
  return absl::StrFormat("\\u{%X}", static_cast<uint32_t>(character));
}

std::string PrintClass(const CharacterSet& set) {
  std::string text = "[";
  for (const auto& [first, last] : set) {
    text += PrintCharacter(first);
    if (last > first) text += "-" + PrintCharacter(last);
  }
  return text + "]";
}

// In a range whose ends have different lengths in UTF-8, xgrammar 0.2.9 lets in overlong forms,
// which are not text. With the characters of three bytes apart, that leaves only ASCII's end, which
// it gets right.
std::string PrintSet(const CharacterSet& set) {
  const CharacterSet others = Without(set, {{0x800, 0xFFFF}});
  const CharacterSet three_bytes = Without(set, others);
  if (others.empty() || three_bytes.empty()) return PrintClass(set);
  return "(" + PrintClass(others) + "|" + PrintClass(three_bytes) + ")";
}

// How a JSON string spells these characters.
std::string PrintJsonSet(const CharacterSet& set) {
  std::vector<std::string> spellings;
  const CharacterSet plain = Without(set, {{0, 0x1F}, {'"', '"'}, {'\\', '\\'}});
  if (!plain.empty()) spellings.push_back(PrintSet(plain));
  CharacterSet letters;
  for (const auto& [character, letter] :
       {std::pair(U'"', U'"'), {'\\', '\\'}, {'\n', 'n'}, {'\r', 'r'}, {'\t', 't'}}) {
    if (Contains(set, character)) letters.emplace_back(letter, letter);
  }
  if (!letters.empty()) spellings.push_back("\\\\" + PrintSet(letters));
  if (spellings.empty()) {
    spellings.push_back(absl::StrFormat("\\\\u%04x", static_cast<uint32_t>(set[0].first)));
  }
  return letters.empty() && !plain.empty() ? spellings[0]
                                           : "(" + absl::StrJoin(spellings, "|") + ")";
}

// xgrammar 0.2.9 builds automata that match too much for "?", "{n,}" and counts above 128: to it,
// "a(bc{1,2})?" matches "ac". So repeats are spelled with the other quantifiers.
std::string PrintRepeat(const std::string& atom, int64_t min, int64_t max) {
  constexpr int64_t kLargestCount = 128;
  const auto times = [&](int64_t least, int64_t most) {
    return absl::StrFormat("%s{%d,%d}", atom, least, most);
  };
  if (max == kUnbounded) {
    return "(" + (min > 1 ? PrintRepeat(atom, min - 1, min - 1) : "") + atom +
           (min > 0 ? "+)" : "*)");
  }
  if (max <= kLargestCount) return "(" + times(min, max) + ")";
  const std::string more =
      times(kLargestCount, kLargestCount) +
      PrintRepeat(atom, std::max<int64_t>(min - kLargestCount, 0), max - kLargestCount);
  return "(" + (min < kLargestCount ? times(min, kLargestCount - 1) + "|" : "") + more + ")";
}

// In xgrammar's syntax, as something that a quantifier can follow.
absl::StatusOr<std::string> Print(const RegexNode& node, bool json) {
  if (node.kind == Kind::kStart || node.kind == Kind::kEnd) {
    return InvalidArgument("an anchor that is not at the start or the end cannot be enforced");
  }
  if (node.kind == Kind::kCharacter) return (json ? PrintJsonSet : PrintSet)(node.characters);
  std::vector<std::string> parts;
  for (const RegexNode& child : node.children) {
    ASSIGN_OR_RETURN(parts.emplace_back(), Print(child, json));
  }
  if (node.kind == Kind::kRepeat) return PrintRepeat(parts[0], node.min, node.max);
  return "(" + absl::StrJoin(parts, node.kind == Kind::kAlternatives ? "|" : "") + ")";
}

absl::StatusOr<RegexNode> ParseAndPad(std::string_view pattern, const RegexNode& padding) {
  ASSIGN_OR_RETURN(RegexNode node, ParseRegex(pattern));
  ResolveAnchors(node, Kind::kStart, padding);
  ResolveAnchors(node, Kind::kEnd, padding);
  return node;
}

// A single automaton, within which xgrammar can decide most tokens in advance.
absl::StatusOr<std::string> Automaton(const RegexNode& node, bool json, Rules& rules) {
  RETURN_IF_ERROR(rules.Spend(States(node)));
  ASSIGN_OR_RETURN(const std::string regex, Print(node, json));
  return "Regex(" + Literal(json ? '"' + regex + '"' : regex) + ")";
}

}  // namespace

absl::StatusOr<std::string> RegexRule(std::string_view pattern, Rules& rules,
                                      std::string_view followers) {
  return rules.Once(
      absl::StrFormat("regex %s %s", followers, pattern), [&]() -> absl::StatusOr<std::string> {
        RETURN_IF_ERROR(rules.Spend(std::ssize(pattern)));
        ASSIGN_OR_RETURN(const RegexNode node, ParseAndPad(pattern, {}));
        ASSIGN_OR_RETURN(const std::string body, Automaton(node, /*json=*/false, rules));
        return rules.Add(followers.empty() ? body : absl::StrFormat("%s (=%s)", body, followers));
      });
}

absl::StatusOr<std::string> JsonPatternRule(std::string_view pattern, Count length, Rules& rules) {
  const std::string key = absl::StrFormat("pattern %d %d %s", length.min, length.max, pattern);
  return rules.Once(key, [&]() -> absl::StatusOr<std::string> {
    RETURN_IF_ERROR(rules.Spend(std::ssize(pattern)));
    ASSIGN_OR_RETURN(const RegexNode anything, ParseRegex("[^]*"));
    ASSIGN_OR_RETURN(RegexNode node, ParseAndPad(pattern, anything));
    Shorten(node, length.max);
    Lengthen(node, length.min);
    if (const Count reached = Length(node); reached.min < length.min || reached.max > length.max) {
      return InvalidArgument("it cannot be enforced together with this %s",
                             reached.min < length.min ? "minLength" : "maxLength");
    }
    ASSIGN_OR_RETURN(const std::string body, Automaton(node, /*json=*/true, rules));
    return rules.Add(body);
  });
}

}  // namespace parley::grammar
