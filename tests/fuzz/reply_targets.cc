// What takes a reply apart, and what holds one to a schema or a regular expression.

#include <random>

#include "common/json.h"
#include "common/log.h"
#include "common/unicode.h"
#include "tests/fuzz/targets.h"
#include "tests/text/call_templates.h"
#include "worker/text/grammar/compiler.h"
#include "worker/text/grammar/regex_search.h"
#include "worker/text/grammar/reply_rules.h"
#include "worker/text/grammar/schema.h"
#include "worker/text/reply_splitter.h"

namespace parley::fuzz {
namespace {

// Reasoning, text, and the name and arguments of each call.
std::vector<std::string> Split(const ReplyForm& form, std::string_view reply, size_t piece_bytes) {
  ReplySplitter splitter(form);
  std::vector<std::string> split(2);
  std::vector<ReplyPart> parts;
  while (!reply.empty()) {
    const size_t end = NextCharacter(reply, std::min(piece_bytes, reply.size()) - 1);
    splitter.Push(reply.substr(0, end), split[1], parts);
    reply.remove_prefix(end);
  }
  splitter.Finish(split[1], parts);
  for (const ReplyPart& part : parts) {
    PARLEY_CHECK(CheckUtf8(part.name).ok() && CheckUtf8(part.text).ok());
    const size_t index = part.call == ReplyPart::kReasoning ? 0 : part.call + 2;
    if (index == split.size()) split.push_back(part.name + " ");
    split.at(index) += part.text;
  }
  if (splitter.ends_with_calls()) split.emplace_back("called");
  return split;
}

std::vector<ReplyForm> EveryForm() {
  std::vector<ReplyForm> forms;
  for (const char* call : {kHermes, kMistral, kMistralArgs, kLlama}) {
    const auto chat_template = ChatTemplate::Parse(TinyTokenizer(), CallTemplate(call)).value();
    const CallStyle* calls = ReplyStyle::Of(*chat_template, TinyTokenizer()).calls;
    PARLEY_CHECK(calls != nullptr);
    for (const Thinking thinking : {Thinking::kOptional, Thinking::kBegun}) {
      for (const char* schema : {"", "{}"}) {
        forms.push_back({.thinking = thinking,
                         .reasoning = {"<think>", "</think>"},
                         .format = {.json_schema = schema},
                         .calls = calls,
                         .callable = {{"add"}, {"now"}}});
      }
    }
  }
  return forms;
}

// A reply counts as accepted if it has a call.
bool CheckReply(std::string_view reply) {
  static const std::vector<ReplyForm> forms = EveryForm();
  if (!CheckUtf8(reply).ok()) return false;
  bool calls = false;
  for (const ReplyForm& form : forms) {
    const std::vector<std::string> whole = Split(form, reply, reply.size());
    PARLEY_CHECK(Split(form, reply, 1) == whole && Split(form, reply, 7) == whole);
    calls |= whole.size() > 2;
  }
  return calls;
}

std::vector<std::string> Replies() {
  return {
      "<think>\nHm, é.\n</think>\n\nSo:\n<tool_call>\n{\"name\": \"add\", \"arguments\": "
      "{\"a\": \"}\\\"\"}}\n</tool_call>\n<tool_call>\n{\"name\": \"now\", \"arguments\": {}}"
      "\n</tool_call>",
      R"({"name": "add", "parameters": {"a": {"b": ["😀\\"]}}})",
      R"(<|python_tag|>{"name": "now", "parameters": {}})",
      R"(Yes.[TOOL_CALLS] [{"name": "add", "arguments": {}}, {"name": "now", "arguments": {}}])"
      R"([TOOL_CALLS][{"name": "add", "arguments": {}}][TOOL_CALLS]now[ARGS]{})"};
}

// Draws among the allowed tokens, and returns the text if it ends soon enough.
std::optional<std::string> Walk(const std::string& ebnf) {
  constexpr int kMaxTokens = 48;
  const Tokenizer& tokenizer = TinyTokenizer();
  const int32_t end = tokenizer.eos_id().value();
  static const auto compiler = grammar::Compiler::Create({&tokenizer, tokenizer.size(), {end}});
  const auto matcher = compiler->Compile(ebnf).value()->Start().value();
  std::mt19937 random(ebnf.size());
  std::string text;
  for (int step = 0; step < kMaxTokens; ++step) {
    const std::span<const uint32_t> mask = matcher->NextTokens().value();
    std::vector<int32_t> allowed, closing;
    for (int32_t id = 0; id < tokenizer.size(); ++id) {
      if ((mask[id / 32] >> id % 32 & 1) == 0) continue;
      allowed.push_back(id);
      if (id == end || tokenizer.Bytes(id).find_first_of("\"]}") == 0) closing.push_back(id);
    }
    const std::vector<int32_t>& from = !closing.empty() && random() % 2 == 0 ? closing : allowed;
    const int32_t token = from[random() % from.size()];
    PARLEY_CHECK(matcher->Accept(token).ok());
    if (token == end) return text;
    text += tokenizer.Bytes(token);
  }
  return std::nullopt;
}

bool CheckFormat(const TextFormat& format) {
  if (!format.is_set() || !CheckUtf8(format.json_schema + format.regex).ok()) return false;
  const absl::StatusOr<std::string> ebnf = grammar::ReplyGrammar({.format = format});
  if (!ebnf.ok()) return CheckRefusal(ebnf.status());
  const std::optional<std::string> text = Walk(*ebnf);
  if (!text) return true;
  PARLEY_CHECK(CheckUtf8(*text).ok());
  if (format.regex.empty()) {
    const grammar::Types types =
        grammar::SchemaDocument::Parse(format.json_schema).value().root().types;
    PARLEY_CHECK((grammar::TypeOf(JsonDocument::Parse(*text).value().root()) & types) != 0);
  } else {
    grammar::Rules rules;
    PARLEY_CHECK(grammar::Finds("^(" + format.regex + ")$", *text, rules).value_or(true));
  }
  return true;
}

std::vector<std::string> Schemas() {
  return {
      R"({"type":"object","properties":{"a":{"type":"integer","minimum":-5,"exclusiveMaximum":120},
"é":{"enum":[null,1.5,"x",{"k":[true]}]}},"required":["a"],"additionalProperties":false})",
      R"({"type":"array","prefixItems":[{"const":"a"},{"type":["null","boolean"]}],"minItems":1,
"maxItems":3,"items":{"type":"number","minimum":0.25,"maximum":7}})",
      R"({"$defs":{"n":{"anyOf":[{"type":"null"},{"type":"object","required":["next"],
"properties":{"next":{"$ref":"#/$defs/n"}}}]}},"$ref":"#/$defs/n"})",
      R"({"oneOf":[{"type":"string","pattern":"^[a-c]+\\d$","minLength":2,"maxLength":5},
{"type":"integer","multipleOf":3,"minimum":0,"maximum":30}]})",
      R"({"allOf":[{"type":"string"},{"format":"date"}],"title":"t"})",
      R"({"type":"object","patternProperties":{"^x":{"type":"null"}},"minProperties":1,
"additionalProperties":false})",
      R"({"type":"object","propertyNames":{"maxLength":2},"additionalProperties":{"const":0}})"};
}

std::vector<std::string> Regexes() {
  return {R"(^(yes|no){1,2}$)", R"([a-cé\d]{2,3}(?:\.\w+)?)", R"((?<n>[^\s"]|\x41|\u00e9)*?😀)",
          R"(\S.\\[\]\-]{2}(|\t|\u{1F600}){3,})"};
}

}  // namespace

Target ReplyTarget() { return {"reply", CheckReply, Replies}; }

Target SchemaTarget() {
  const auto check = [](std::string_view text) {
    return CheckFormat({.json_schema = std::string(text)});
  };
  return {"schema", check, Schemas};
}

Target RegexTarget() {
  const auto check = [](std::string_view text) {
    return CheckFormat({.regex = std::string(text)});
  };
  return {"regex", check, Regexes};
}

}  // namespace parley::fuzz
