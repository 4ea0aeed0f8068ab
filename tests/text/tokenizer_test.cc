#include <random>
#include <thread>

#include "tests/text/fixtures.h"
#include "worker/checkpoint/hub.h"
#include "worker/text/bpe.h"

namespace parley {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

void ExpectTexts(const Tokenizer& tokenizer, JsonView expected) {
  ASSERT_FALSE(expected["texts"].items().empty());
  for (const JsonView sample : expected["texts"].items()) {
    const Ids ids = IdsOf(sample["ids"]);
    EXPECT_EQ(tokenizer.Encode(TextOf(sample["text"])).value(), ids) << sample["text"].Minified();
    EXPECT_EQ(tokenizer.Decode(ids), TextOf(sample["decoded"]));
  }
}

void ExpectChats(const ChatTemplate& chat_template, JsonView expected) {
  const JsonDocument samples = JsonDocument::Read(Fixture("samples.json")).value();
  const std::vector<JsonView> chats = samples.root()["chats"].items();
  ASSERT_EQ(expected["chats"].items().size(), chats.size());
  Encoding previous;
  for (size_t i = 0; i < chats.size(); ++i) {
    const JsonView wanted = expected["chats"].items()[i];
    const auto encoding = chat_template.Encode(SampleChat(chats[i]).chat(), &previous);
    ASSERT_EQ(encoding.ok(), !wanted["text"].is_null()) << i << encoding.status();
    if (!encoding.ok()) continue;
    EXPECT_EQ(encoding->text, TextOf(wanted["text"]));
    EXPECT_EQ(encoding->ids, IdsOf(wanted["ids"])) << encoding->text;
    previous = *encoding;
  }
}

TEST(Tokenizer, EqualsTheOriginalsInEachFamily) {
  for (const std::string family : {"llama2", "llama2-normalized", "mistral", "phi3", "gemma3",
                                   "llama3", "nemo", "qwen", "odd", "sentencepiece"}) {
    SCOPED_TRACE(family);
    const auto tokenizer = LoadFixture(family);
    const JsonDocument expected = JsonDocument::Read(Fixture(family + "/expected.json")).value();
    ExpectTexts(*tokenizer, expected.root());
    if (family == "sentencepiece") continue;
    const auto file = Fixture("templates/" + TextOf(expected.root()["template"]) + ".jinja");
    ExpectChats(*ChatTemplate::Load(*tokenizer, file).value(), expected.root());
  }
}

TEST(RealTokenizer, Gpt2EqualsTheOriginalFromEitherKindOfFile) {
  const auto folder = ResolveModel("openai-community/gpt2", ModelFiles::kWithoutWeights);
  if (!folder.ok()) GTEST_SKIP() << folder.status();
  const JsonDocument expected = JsonDocument::Read(Fixture("gpt2.json")).value();
  // The hub's vocab.json and merges.txt are not downloaded where there is a tokenizer.json.
  const JsonDocument whole = JsonDocument::Read(*folder / "tokenizer.json").value();
  const ScratchFolder parts;
  parts.Write("vocab.json", whole.root()["model"]["vocab"].Minified());
  std::string merges = "#version: 0.2\n";
  for (const JsonView merge : whole.root()["model"]["merges"].items())
    merges += TextOf(merge) + "\n";
  parts.Write("merges.txt", merges);
  for (const char* file : {"config.json", "tokenizer_config.json"}) {
    std::filesystem::copy_file(*folder / file, parts.path() / file);
  }
  for (const std::filesystem::path& path : {*folder, parts.path()}) {
    const auto tokenizer = Tokenizer::Load(path).value();
    ExpectTexts(*tokenizer, expected.root());
    EXPECT_EQ(tokenizer->eos_id(), 50256);
  }
}

TEST(RealTokenizer, SmolLm2AndItsTemplateEqualTheOriginals) {
  const auto folder =
      ResolveModel("HuggingFaceTB/SmolLM2-135M-Instruct", ModelFiles::kWithoutWeights);
  if (!folder.ok()) GTEST_SKIP() << folder.status();
  const JsonDocument expected = JsonDocument::Read(Fixture("SmolLM2-135M-Instruct.json")).value();
  const auto tokenizer = Tokenizer::Load(*folder).value();
  ExpectTexts(*tokenizer, expected.root());
  ExpectChats(*ChatTemplate::Load(*tokenizer).value(), expected.root());
}

TEST(Tokenizer, ReadsOptStyleFilesAsWindowsSavesThem) {
  const ScratchFolder folder;
  folder.Write("vocab.json",
               "\xEF\xBB\xBF"
               R"({"</s>":0,"a":1,"b":2,"Ġ":3,"ab":4,"Ġab":5})");
  folder.Write("merges.txt", "\xEF\xBB\xBF#version: 0.2\r\na b\r\nĠ ab\r\n");
  folder.Write("tokenizer_config.json", R"({"add_bos_token":true})");
  folder.Write("special_tokens_map.json", R"({"bos_token":{"content":"</s>","normalized":true}})");
  folder.Write("added_tokens.json", R"({"<new>":6})");
  const auto tokenizer = Tokenizer::Load(folder.path()).value();
  EXPECT_THAT(tokenizer->Encode("ab ab<new></s>").value(), ElementsAre(0, 4, 5, 6, 0));
  EXPECT_EQ(tokenizer->Decode(Ids{0, 4, 5, 6}), "ab ab<new>");

  folder.Write("tokenizer_config.json", R"({"tokenizer_class":"Qwen2Tokenizer"})");
  EXPECT_THAT(ErrorOf(Tokenizer::Load(folder.path())), HasSubstr("needs its tokenizer.json"));
}

TEST(Tokenizer, ARawPromptGetsOneBosAndAContinuationNothingExtra) {
  for (const char* family : {"llama2", "mistral", "llama3", "sentencepiece"}) {
    const auto tokenizer = LoadFixture(family);
    const int32_t bos = tokenizer->bos_id().value();
    const Ids ids = tokenizer->Encode(std::string(tokenizer->Bytes(bos)) + "Two").value();
    EXPECT_EQ(ids[0], bos);
    EXPECT_NE(ids[1], bos);
    const Ids more = tokenizer->Encode("Two", TextPosition::kContinuation).value();
    EXPECT_THAT(more, Not(Contains(bos)));
    EXPECT_EQ(tokenizer->Decode(more, TextPosition::kContinuation), "Two");
  }
}

TEST(Tokenizer, ThePostProcessorOutranksAddBosToken) {
  const FixtureCopy folder("llama3");
  folder.Replace("tokenizer_config.json", "{", R"({"add_bos_token":false,)");
  const auto tokenizer = Tokenizer::Load(folder.path()).value();
  EXPECT_THAT(tokenizer->Encode("").value(), ElementsAre(tokenizer->bos_id().value()));
}

TEST(Tokenizer, AVocabularyCannotSpellASpecialTokenFromMarkedText) {
  const FixtureCopy folder("sentencepiece");
  folder.Write("tokenizer_config.json", R"({"additional_special_tokens":["<turn>"]})");
  const auto tokenizer = Tokenizer::Load(folder.path()).value();
  const int32_t turn = tokenizer->Find("<turn>").value();
  EXPECT_THAT(tokenizer->Encode("a<turn>b").value(), Contains(turn));
  const Ids ids = tokenizer->EncodeMarked(MarkedText("a<turn>b", /*marked=*/true)).value().ids;
  EXPECT_THAT(ids, Not(Contains(turn)));
  EXPECT_EQ(tokenizer->Decode(ids), "a<turn>b");
}

TEST(Tokenizer, LongRunsComeBackWhole) {
  for (const char* family : {"mistral", "nemo", "qwen"}) {
    const auto tokenizer = LoadFixture(family);
    for (const char* unit : {"a", " ", "A", "\n ", "\u0323"}) {
      std::string text = "#";
      while (text.size() < 200'000) text += unit;
      EXPECT_TRUE(tokenizer->Decode(tokenizer->Encode(text).value()) == text) << family << unit;
    }
  }
}

TEST(Tokenizer, ALongWordMergesAsItsPartsDoWhateverTheOrderOfMerges) {
  std::vector<std::string> tokens = {"#", "a", "b"};
  std::vector<std::pair<std::string, std::string>> merges;
  for (size_t i = 1; tokens[i].size() < 4; ++i) {
    for (const char* letter : {"a", "b"}) {
      const std::string token = tokens.emplace_back(tokens[i] + letter);
      for (size_t cut = 1; cut < token.size(); ++cut) {
        merges.emplace_back(token.substr(0, cut), token.substr(cut));
      }
    }
  }
  Vocabulary vocabulary;
  for (size_t id = 0; id < tokens.size(); ++id) ASSERT_TRUE(vocabulary.Add(tokens[id], id).ok());

  for (int seed = 0; seed < 10; ++seed) {
    std::minstd_rand random(seed + 1);
    std::ranges::shuffle(merges, random);
    Bpe bpe(vocabulary, {}, merges.size());
    std::string identity;
    for (const auto& [left, right] : merges) ASSERT_TRUE(bpe.AddMerge(left, right, identity).ok());
    std::string word;
    Ids of_parts;
    while (word.size() < 20'000) {
      std::string part = "#";  // It joins nothing.
      while (part.size() < 40) part += "ab"[random() % 2];
      bpe.Encode(part, of_parts);
      word += part;
    }
    Ids of_word;
    bpe.Encode(word, of_word);
    EXPECT_TRUE(of_word == of_parts) << seed;
  }
}

TEST(Tokenizer, ThreadsShareOne) {
  const auto tokenizer = LoadFixture("llama3");
  const std::string text = ReadTextFile(Fixture("samples.json")).value();
  const Ids alone = tokenizer->Encode(text).value();
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int i = 0; i < 20; ++i) EXPECT_EQ(tokenizer->Encode(text).value(), alone);
    });
  }
}

TEST(Tokenizer, TheFingerprintFollowsContentNotLayout) {
  const FixtureCopy folder("qwen");
  const auto fingerprint = [&] { return Tokenizer::Load(folder.path()).value()->fingerprint(); };
  std::string last = LoadFixture("qwen")->fingerprint();
  folder.Replace("tokenizer.json", R"({"type":"NFC"})", "{ \"type\":\n\"NFC\" }");
  folder.Replace("tokenizer_config.json", "{", R"({"chat_template":"x",)");
  EXPECT_EQ(fingerprint(), last);
  for (const auto& [from, to] : {std::pair("NFC", "NFKC"),
                                 {"<think>", "<ponder>"},
                                 {R"("special":false)", R"("special":true)"},
                                 {R"("merges":[)", R"("merges":[["t","h"],)"}}) {
    folder.Replace("tokenizer.json", from, to);
    EXPECT_NE(fingerprint(), last) << from;
    last = fingerprint();
  }
}

TEST(Tokenizer, RefusesByName) {
  const char* const cases[][3] = {
      {R"("NFC")", R"("Precompiled")", "normalizer \"Precompiled\""},
      {R"("Split")", R"("Whitespace")", "pre-tokenizer \"Whitespace\""},
      {R"("BPE")", R"("Unigram")", "model \"Unigram\""},
      {R"("decoder":{"type":"ByteLevel")", R"("decoder":{"type":"CTC")", "CTC"},
      {R"("post_processor":null)", R"("post_processor":{"type":"BertProcessing"})", "Bert"},
      {R"("dropout":null)", R"("dropout":0.1)", "dropout"},
      {R"("merges":[)", R"("merges":["no such",)", "\"such\""},
      {R"("vocab":{)", R"("vocab":{"huge":99999999999,)", "\"huge\""},
      {R"("vocab":{)", "\n\n  // Words\n", "(line 3, column 3)"},
      {"(?i:", "(?i:(", "bad pattern"},
      {R"("vocab":{)", R"("vocab":)", "tokenizer.json: not valid JSON"}};
  for (const auto& [from, to, message] : cases) {
    const FixtureCopy folder("qwen");
    folder.Replace("tokenizer.json", from, to);
    EXPECT_THAT(ErrorOf(Tokenizer::Load(folder.path())), HasSubstr(message));
  }
  const ScratchFolder folder;
  EXPECT_THAT(ErrorOf(Tokenizer::Load(folder.path())), HasSubstr("--tokenizer"));
  EXPECT_THAT(ErrorOf(Tokenizer::Load(folder.path() / "gone")), HasSubstr("No such file"));
  folder.Write("tokenizer.model", "IQ== 0\nIg== 1\n");
  EXPECT_THAT(ErrorOf(Tokenizer::Load(folder.path())), HasSubstr("not a SentencePiece model"));
  folder.Write("tokenizer.json", "version https://git-lfs.github.com/spec/v1\n");
  EXPECT_THAT(ErrorOf(Tokenizer::Load(folder.path())), HasSubstr("Git LFS"));
  EXPECT_THAT(ErrorOf(LoadFixture("qwen")->Encode("caf\xE9")), HasSubstr("not UTF-8"));
}

}  // namespace
}  // namespace parley
