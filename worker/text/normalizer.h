#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/json.h"
#include "worker/text/marked_text.h"

namespace parley {

// The "normalizer" of a tokenizer.json. The default one changes nothing.
class Normalizer {
 public:
  absl::Status Read(JsonView json);

  // Marks follow their characters. Without `prepend`, Prepend steps are left out.
  MarkedText Apply(MarkedText text, bool prepend) const;

 private:
  enum class Kind { kNfc, kNfkc, kPrepend, kReplace };
  struct Step {
    Kind kind;
    std::string from, to;
  };

  std::vector<Step> steps_;
};

}  // namespace parley
