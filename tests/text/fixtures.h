#pragma once

#include <gmock/gmock.h>

#include <filesystem>

#include "common/text_file.h"
#include "tests/checkpoint/support.h"
#include "tests/text/sample_chat.h"
#include "worker/text/tokenizer.h"

// scripts/fixtures/make_text.py writes the files that these read.
namespace parley {

using Ids = std::vector<int32_t>;

inline std::filesystem::path Fixture(const std::string& name) {
  return "tests/fixtures/text/" + name;
}

inline std::unique_ptr<const Tokenizer> LoadFixture(const std::string& name) {
  return Tokenizer::Load(Fixture(name)).value();
}

inline Ids IdsOf(JsonView json) {
  Ids ids;
  for (const JsonView id : json.items()) ids.push_back(id.integer().value());
  return ids;
}

// A copy of a fixture, to tamper with.
class FixtureCopy : public ScratchFolder {
 public:
  explicit FixtureCopy(const std::string& name) { std::filesystem::copy(Fixture(name), path()); }

  void Replace(const std::string& name, const std::string& from, const std::string& to) const {
    std::string text = ReadWhole(path() / name);
    Write(name, text.replace(text.find(from), from.size(), to));
  }
};

}  // namespace parley
