#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "worker/text/tokenizer.h"

namespace parley::fuzz {

// One parser, with what must hold for any input. Run it from the repository's root.
struct Target {
  std::string name;
  // Returns whether the parser accepted the input. A broken property ends the process.
  bool (*check)(std::string_view input);
  std::vector<std::string> (*seeds)();  // The parser accepts each.
};

Target SafetensorsTarget();
Target TorchTarget();
Target PickleTarget();
Target TokenizerTarget();
Target TemplateTarget();
Target HttpTarget();
Target ReplyTarget();
Target SchemaTarget();
Target RegexTarget();
Target CalibrationTarget();
Target TokensTarget();
Target ConfigTarget();
Target AdapterTarget();
Target RanksTarget();

inline std::vector<Target> AllTargets() {
  return {SafetensorsTarget(), TorchTarget(),       PickleTarget(), TokenizerTarget(),
          TemplateTarget(),    HttpTarget(),        ReplyTarget(),  SchemaTarget(),
          RegexTarget(),       CalibrationTarget(), TokensTarget(), ConfigTarget(),
          AdapterTarget(),     RanksTarget()};
}

// Checks that an error blames the input and gives a reason. Returns false.
bool CheckRefusal(const absl::Status& status);

const Tokenizer& TinyTokenizer();
// `path` is below tests/fixtures.
std::string Fixture(const std::string& path);
// Writes a file in a folder that lasts as long as the process, and returns its path.
std::string Scratch(const std::string& name, std::string_view content);

}  // namespace parley::fuzz
