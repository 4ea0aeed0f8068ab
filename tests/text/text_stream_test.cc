#include "worker/text/text_stream.h"

#include <random>

#include "common/unicode.h"
#include "tests/text/fixtures.h"
#include "worker/text/vocabulary.h"

namespace parley {
namespace {

using testing::ElementsAre;
using Strings = std::vector<std::string>;

// What the stream gives for each scripted piece, and then at its end.
Strings Stream(const Tokenizer& tokenizer, const Strings& script, const Strings& stops = {}) {
  TextStream stream(tokenizer, TextPosition::kContinuation, stops);
  Strings pieces;
  for (const std::string& text : script) {
    const Ids ids = tokenizer.Encode(text, TextPosition::kContinuation).value();
    pieces.emplace_back();
    for (const int32_t id : ids) stream.Push(id, pieces.back());
  }
  stream.Finish(pieces.emplace_back());
  return pieces;
}

TEST(TextStream, KeepsEverySpaceOfAContinuation) {
  for (const char* family : {"llama2", "mistral", "sentencepiece", "llama3"}) {
    EXPECT_THAT(Stream(*LoadFixture(family), {" red", " boats", "\n    sail"}),
                ElementsAre(" red", " boats", "\n    sail", ""));
  }
}

TEST(TextStream, StopStringsNeverLeak) {
  const auto tokenizer = LoadFixture("qwen");
  EXPECT_THAT(Stream(*tokenizer, {"ok E", "N", "D more"}, {"END"}), ElementsAre("ok ", "", "", ""));
  EXPECT_THAT(Stream(*tokenizer, {"ok E", "N", "<|im_end|>"}, {"END"}),
              ElementsAre("ok ", "", "", "EN"));
  EXPECT_THAT(Stream(*tokenizer, {"aa", "ab!"}, {"", "aab"}), ElementsAre("", "a", ""));
  EXPECT_THAT(Stream(*tokenizer, {"a世", "x世界"}, {"世界"}), ElementsAre("a", "世x", ""));
  const int32_t merged = tokenizer->Find(".ĊĊ").value();
  TextStream stream(*tokenizer, TextPosition::kContinuation, Strings{"\n"});
  std::string text;
  EXPECT_FALSE(stream.Push(merged, text));
  EXPECT_EQ(text, ".");
}

TEST(TextStream, JoinsSplitCharactersAndReplacesBrokenOnes) {
  const auto tokenizer = LoadFixture("llama2");
  TextStream stream(*tokenizer, TextPosition::kContinuation);
  Strings pieces;
  for (const uint8_t byte : std::string("🙂\xE4\xB8!\xFF\xC3")) {
    stream.Push(tokenizer->Find(FallbackToken(byte)).value(), pieces.emplace_back());
  }
  stream.Finish(pieces.emplace_back());
  EXPECT_THAT(pieces, ElementsAre("", "", "", "🙂", "", "", "\uFFFD!", "\uFFFD", "", "\uFFFD"));
}

TEST(TextStream, RandomTokensGiveValidTextCutAtTheStopString) {
  const auto tokenizer = LoadFixture("llama3");
  std::mt19937 random(7);
  for (int round = 0; round < 300; ++round) {
    Ids ids(40);
    for (int32_t& id : ids) id = static_cast<int32_t>(random() % (tokenizer->size() + 40)) - 20;
    const std::string whole = tokenizer->Decode(ids);
    const size_t begin = PreviousCharacter(whole, 1 + random() % whole.size());
    const std::string stop =
        whole.substr(begin, NextCharacter(whole, NextCharacter(whole, begin)) - begin);
    TextStream stream(*tokenizer, TextPosition::kStart, Strings{stop});
    std::string joined;
    for (const int32_t id : ids) {
      std::string piece;
      stream.Push(id, piece);
      ASSERT_TRUE(CheckUtf8(piece).ok());
      joined += piece;
    }
    stream.Finish(joined);
    EXPECT_TRUE(stream.stopped());
    EXPECT_EQ(joined, whole.substr(0, whole.find(stop)));
  }
}

}  // namespace
}  // namespace parley
