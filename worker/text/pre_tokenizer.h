#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "common/json.h"
#include "worker/text/pattern.h"

namespace parley {

// Where a stretch of plain text lies, which decides whether it gets a leading space.
enum class Place { kStart, kContinuation, kInside };

// The "pre_tokenizer" of a tokenizer.json: cuts text into words that no token may span.
class PreTokenizer {
 public:
  using WordSink = absl::FunctionRef<void(std::string_view)>;

  absl::Status Read(JsonView json);
  absl::Status AddByteLevel(bool add_prefix_space, bool use_regex);

  // Whether the vocabulary spells bytes as characters. Words are given as plain bytes anyway.
  bool byte_level() const { return byte_level_; }

  absl::Status Split(std::string_view text, Place place, WordSink on_word) const {
    return Run(0, text, place, on_word);
  }

 private:
  // What becomes of a delimiter.
  enum class Behavior { kIsolated, kRemoved, kMergedWithPrevious, kMergedWithNext, kContiguous };
  enum class Prefix { kNever, kFirst, kAlways };

  // Splits if it has a pattern. Otherwise it respells spaces, and may put one in front.
  struct Step {
    std::optional<Pattern> pattern;
    Behavior behavior = Behavior::kIsolated;
    bool invert = false;
    std::string space;
    Prefix prefix = Prefix::kNever;
  };

  absl::Status AddSplit(absl::StatusOr<Pattern> pattern, Behavior behavior, bool invert = false);
  absl::Status ReadSplit(JsonView json);
  absl::Status ReadMetaspace(JsonView json);
  absl::Status Run(size_t index, std::string_view text, Place place, WordSink on_word) const;
  absl::Status RunSplit(size_t index, std::string_view text, Place place, WordSink on_word) const;

  std::vector<Step> steps_;
  bool byte_level_ = false;
};

}  // namespace parley
