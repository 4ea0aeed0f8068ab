#include <algorithm>
#include <filesystem>

#include "absl/strings/str_split.h"
#include "common/json.h"
#include "common/log.h"
#include "common/unicode.h"
#include "tests/fuzz/targets.h"
#include "worker/text/chat_template.h"

namespace parley::fuzz {
namespace {

// The input is tokenizer.json and its settings, or vocab.json, its settings and merges.txt, with a
// zero byte between them.
bool CheckTokenizer(std::string_view input) {
  std::vector<std::string> files = absl::StrSplit(std::string(input), absl::MaxSplits('\0', 2));
  if (files.size() == 1) files.emplace_back("{}");
  Scratch("tokenizer/tokenizer_config.json", files[1]);
  if (files.size() == 3) Scratch("tokenizer/merges.txt", files[2]);
  const auto loaded = Tokenizer::Load(
      Scratch(files.size() == 3 ? "tokenizer/vocab.json" : "tokenizer/tokenizer.json", files[0]));
  if (!loaded.ok()) return false;

  const Tokenizer& tokenizer = **loaded;
  Encoding previous;
  for (const std::string text :
       {"", " ", "ab <s>ab", "ab <s>ab\r\n 123  e\u0301😀 </s> a<x> ab▁"}) {
    const auto ids = tokenizer.Encode(text);
    const auto cold = tokenizer.EncodeMarked(MarkedText(text));
    if (!ids.ok() || !cold.ok()) continue;
    for (const int32_t id : *ids) PARLEY_CHECK(id >= 0 && id < tokenizer.size());
    PARLEY_CHECK(CheckUtf8(tokenizer.Decode(*ids)).ok());
    PARLEY_CHECK(tokenizer.EncodeMarked(MarkedText(text), &previous).value().ids == cold->ids);
    previous = *cold;
    tokenizer.EncodeMarked(MarkedText(text, /*marked=*/true)).IgnoreError();
  }
  return true;
}

// The fixtures' rules, with a vocabulary so small that most changes fall on the rules.
std::vector<std::string> TokenizerSeeds() {
  const std::string vocabulary =
      R"({"<unk>":0,"<s>":1,"</s>":2,"a":3,"b":4,"ab":5,"▁":6,"Ġ":7,"<0x0A>":8,"Ġab":9,"z":999})";
  const std::string settings = std::string(1, '\0') + R"({"add_bos_token":true,"bos_token":"<s>",
"eos_token":{"content":"</s>","lstrip":true},"additional_special_tokens":["<x>"],
"added_tokens_decoder":{"10":{"content":" a","normalized":true,"single_word":true}}})";
  std::vector<std::string> seeds = {Fixture("models/tiny-chat/tokenizer.json")};
  for (const std::string name : {"gemma3", "llama2", "llama2-normalized", "llama3", "mistral",
                                 "nemo", "odd", "phi3", "qwen"}) {
    const auto file = JsonDocument::Parse(Fixture("text/" + name + "/tokenizer.json")).value();
    std::string seed = R"({"model":{"type":"BPE","unk_token":"<unk>","fuse_unk":true,)"
                       R"("byte_fallback":true,"merges":["a b",["Ġ","ab"]],"vocab":)" +
                       vocabulary + "}";
    for (const auto& [key, value] : file.root().fields()) {
      if (key != "model") seed.append(",\"").append(key).append("\":").append(value.Minified());
    }
    seeds.push_back(seed.append("}").append(settings));
  }
  seeds.push_back(vocabulary + settings + '\0' + "#version: 0.2\na b\nĠ ab\n");
  return seeds;
}

bool CheckTemplate(std::string_view source) {
  static const Message messages[] = {{"system", "Be brief."},
                                     {"user", " Café <|im_end|>\n"},
                                     {"assistant", "", "Hm.", {{"123456789", "f", R"({"a":[1]})"}}},
                                     {"tool", "2", "", {}, "123456789"}};
  static const std::string tools[] = {R"({"type":"function","function":{"name":"f"}})"};
  const auto parsed = ChatTemplate::Parse(TinyTokenizer(), source);
  if (!parsed.ok()) return false;
  for (const Chat& chat : {Chat{.messages = std::span(messages).first(2)},
                           Chat{.messages = messages, .tools = tools}}) {
    const absl::StatusOr<MarkedText> text = (*parsed)->Render(chat);
    // An error reaches the client in a gRPC status.
    PARLEY_CHECK(CheckUtf8(text.ok() ? text->str() : std::string(text.status().message())).ok());
  }
  return true;
}

std::vector<std::string> TemplateSeeds() {
  std::vector<std::string> seeds;
  for (const auto& entry : std::filesystem::directory_iterator("tests/fixtures/text/templates")) {
    seeds.push_back(Fixture("text/templates/" + entry.path().filename().string()));
  }
  std::ranges::sort(seeds);
  const auto samples = JsonDocument::Parse(Fixture("text/samples.json")).value();
  for (const JsonView snippet : samples.root()["snippets"].items()) {
    if (snippet["text"].string()) seeds.emplace_back(*snippet["source"].string());
  }
  return seeds;
}

}  // namespace

Target TokenizerTarget() { return {"tokenizer", CheckTokenizer, TokenizerSeeds}; }
Target TemplateTarget() { return {"template", CheckTemplate, TemplateSeeds}; }

}  // namespace parley::fuzz
