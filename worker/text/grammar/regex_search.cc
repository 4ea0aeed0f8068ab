#include "worker/text/grammar/regex_search.h"

#include <set>
#include <string>

#include "common/status.h"
#include "common/unicode.h"
#include "worker/text/grammar/regex_parser.h"

namespace parley::grammar {
namespace {

using Kind = RegexNode::Kind;
using Offsets = std::set<size_t>;

class Search {
 public:
  Search(std::string_view text, Rules& rules) : text_(text), rules_(rules) {}

  // Where matches of `node` that start at `starts` can end.
  absl::StatusOr<Offsets> Ends(const RegexNode& node, Offsets starts) {
    if (starts.empty()) return starts;
    work_ += std::ssize(starts);
    RETURN_IF_ERROR(rules_.Spend(work_ / kStepsPerState));
    work_ %= kStepsPerState;
    if (node.kind == Kind::kRepeat) return RepeatEnds(node, std::move(starts));
    Offsets ends;
    for (const RegexNode& child : node.children) {
      ASSIGN_OR_RETURN(Offsets reached, Ends(child, starts));
      if (node.kind == Kind::kSequence) {
        starts = std::move(reached);
      } else {
        ends.merge(reached);
      }
    }
    if (node.kind == Kind::kSequence) return starts;
    for (const size_t at : starts) {
      if (node.kind == Kind::kStart ? at == 0 : node.kind == Kind::kEnd && at == text_.size()) {
        ends.insert(at);
      } else if (at < text_.size() && Contains(node.characters, CharacterAt(text_, at))) {
        ends.insert(NextCharacter(text_, at));
      }
    }
    return ends;
  }

 private:
  static constexpr int64_t kStepsPerState = 16;

  absl::StatusOr<Offsets> RepeatEnds(const RegexNode& node, Offsets reached) {
    Offsets ends;
    for (int64_t times = 0; !reached.empty(); ++times) {
      if (times >= node.min) {
        std::erase_if(reached, [&](size_t at) { return !ends.insert(at).second; });
      }
      if (times == node.max) break;
      ASSIGN_OR_RETURN(reached, Ends(node.children[0], std::move(reached)));
    }
    return ends;
  }

  const std::string_view text_;
  Rules& rules_;
  int64_t work_ = 0;
};

}  // namespace

absl::StatusOr<bool> Finds(std::string_view pattern, std::string_view text, Rules& rules) {
  RETURN_IF_ERROR(rules.Spend(1 + std::ssize(pattern) / 8));
  const absl::StatusOr<RegexNode> node = ParseRegex(pattern);
  RETURN_IF_ERROR(WithContext(node.status(), absl::StrFormat("the pattern \"%s\"", pattern)));
  Offsets starts = {text.size()};
  for (size_t at = 0; at < text.size(); at = NextCharacter(text, at)) starts.insert(at);
  ASSIGN_OR_RETURN(const Offsets ends, Search(text, rules).Ends(*node, std::move(starts)));
  return !ends.empty();
}

}  // namespace parley::grammar
