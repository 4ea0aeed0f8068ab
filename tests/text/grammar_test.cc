#include <optional>
#include <random>
#include <string>
#include <vector>

#include "tests/text/call_templates.h"
#include "tests/text/fixtures.h"
#include "worker/text/grammar/compiler.h"
#include "worker/text/grammar/regex_search.h"
#include "worker/text/grammar/reply_rules.h"
#include "worker/text/reply_splitter.h"
#include "worker/text/text_stream.h"

namespace parley {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using Texts = std::vector<std::string>;

class Forms : public testing::Test {
 protected:
  Forms() { Use("qwen", "<|im_end|>", kHermes); }

  void Use(const std::string& fixture, const std::string& end, const std::string& call) {
    tokenizer_ = LoadFixture(fixture);
    end_ = tokenizer_->Find(end).value();
    style_ =
        ReplyStyle::Of(*ChatTemplate::Parse(*tokenizer_, CallTemplate(call)).value(), *tokenizer_);
    compiler_ = grammar::Compiler::Create(
        {tokenizer_.get(), tokenizer_->size(), {end_}, style_.special_markers});
  }

  ReplyForm WithTools() const {
    return {.reasoning = style_.reasoning,
            .calls = style_.calls,
            .callable = {{"add", "", R"({"properties": {"a": {"type": "string"}}})"}, {"now"}}};
  }

  Ids Encode(const std::string& text) const {
    return tokenizer_->Encode(text, TextPosition::kContinuation).value();
  }

  // Goes by the masks, and checks that the matcher agrees with them.
  bool Allows(const grammar::Grammar& compiled, const std::string& text) const {
    const auto matcher = compiled.Start().value();
    Ids ids = Encode(text);
    ids.push_back(end_);
    for (const int32_t id : ids) {
      const bool in_mask = (matcher->NextTokens().value()[id / 32] >> id % 32 & 1) != 0;
      EXPECT_EQ(matcher->Accept(id).ok(), in_mask) << text;
      if (!in_mask) return false;
    }
    return true;
  }

  void Check(const ReplyForm& form, const Texts& allowed, const Texts& refused) const {
    SCOPED_TRACE(form.format.json_schema + form.format.regex);
    const auto ebnf = grammar::ReplyGrammar(form);
    ASSERT_TRUE(ebnf.ok()) << ebnf.status();
    const auto compiled = compiler_->Compile(*ebnf);
    ASSERT_TRUE(compiled.ok()) << compiled.status() << *ebnf;
    for (const std::string& text : allowed) EXPECT_TRUE(Allows(**compiled, text)) << text;
    for (const std::string& text : refused) EXPECT_FALSE(Allows(**compiled, text)) << text;
  }

  void Schema(const std::string& schema, const Texts& allowed, const Texts& refused) const {
    Check({.format = {.json_schema = schema}}, allowed, refused);
  }

  static std::string Refusal(const TextFormat& format) {
    const absl::Status status = grammar::ReplyGrammar({.format = format}).status();
    EXPECT_TRUE(absl::IsInvalidArgument(status)) << format.json_schema << format.regex;
    return std::string(status.message());
  }

  // Reasoning, text, and then "name arguments" for each call. It must not matter how it is cut.
  Texts Split(const ReplyForm& form, const std::string& reply) const {
    TextStream stream(*tokenizer_, TextPosition::kContinuation, {}, style_.special_markers);
    Texts by_token;
    for (const int32_t id : Encode(reply)) stream.Push(id, by_token.emplace_back());
    Texts by_byte;
    for (const char byte : reply) by_byte.emplace_back(1, byte);
    std::optional<Texts> first;
    for (const Texts& pieces : {Texts{reply}, by_token, by_byte}) {
      ReplySplitter splitter(form);
      Texts split(2);
      std::vector<ReplyPart> parts;
      for (const std::string& piece : pieces) splitter.Push(piece, split[1], parts);
      splitter.Finish(split[1], parts);
      for (const ReplyPart& part : parts) {
        if (!part.name.empty()) split.push_back(part.name + " ");
        split[part.call == ReplyPart::kReasoning ? 0 : part.call + 2] += part.text;
      }
      if (splitter.ends_with_calls()) split.emplace_back("called");
      EXPECT_EQ(split, first.value_or(split));
      first = split;
    }
    return *first;
  }

  std::unique_ptr<const Tokenizer> tokenizer_;
  int32_t end_ = 0;
  ReplyStyle style_;
  std::unique_ptr<const grammar::Compiler> compiler_;
};

TEST_F(Forms, AnyJsonIsWhatEveryParserReads) {
  Schema("{}", {"null", "-0.5e-3", R"("é\n\ud83d\ude00")", R"([1,{"a": [], "b":{}}, true])"},
         {"", "01", "1e999", "123456789012345678901", R"("\ud83d")", "\"\t\"", "[1,]", "1 ",
          "{1: 1}"});
}

TEST_F(Forms, Objects) {
  Schema(
      R"({"properties": {"a": {"type": "integer"}, "b\"": {"const": null}, "c": false}, "required": ["b\"", "d"]})",
      {R"({"a": 1, "b\"": null, "d": []})", R"({"b\"":null,"d":1})"},
      {"{}", R"({"b\"": null})", R"({"b\"": null, "c": 1, "d": 1})",
       R"({"b\"": null, "d": 1, "e": 1})"});
  Schema(
      R"({"properties": {"ab": {"type": "null"}}, "additionalProperties": {"type": "integer"}, "minProperties": 1, "maxProperties": 3})",
      {R"({"ab": null})", R"({"a": 1, "abc": 2})"},
      {"{}", R"({"ab": 1})", R"({"a\u0062": 1})", R"({"ab": null, "x": 1, "y": 1, "z": 1})"});
  Schema(R"({"patternProperties": {"^x": {"type": "integer"}}})", {R"({"x1": 1})"},
         {R"({"x1": ""})"});
  Schema(
      R"({"properties": {"x": {"minimum": 2}}, "patternProperties": {"^x": {"type": "integer"}}})",
      {R"({"x": 2})"}, {R"({"x": 2.5})", R"({"x": 1})"});
  Schema(R"({"propertyNames": {"enum": ["a", 1]}})", {R"({"a": 1})"}, {R"({"b": 1})", "{1: 1}"});
}

TEST_F(Forms, Arrays) {
  Schema(
      R"({"prefixItems": [{"const": 1}, {"const": 2}], "items": {"const": 3}, "minItems": 1, "maxItems": 4})",
      {"[1]", "[1, 2]", "[1,2,3,3]"}, {"[]", "[1, 3]", "[1, 2, 3, 3, 3]"});
  Schema(R"({"items": [{"const": 1}], "additionalItems": false})", {"[]", "[1]"}, {"[1, 1]"});
  Schema(R"({"items": {"type": "null"}, "minItems": 2})", {"[null, null, null]"}, {"[null]"});
}

TEST_F(Forms, LongCountsHoldToTheirEnds) {
  const auto check = [&](const TextFormat& format, const std::string& open, const std::string& each,
                         const std::string& close) {
    const auto text = [&](int count) {
      std::string whole = open;
      for (int i = 1; i < count; ++i) whole += each;
      return whole + close;
    };
    Check({.format = format}, {text(130), text(256), text(300)}, {text(1), text(129), text(301)});
  };
  check({.regex = "a{130,300}|ab"}, "a", "a", "");
  check({.json_schema = R"({"anyOf": [{"minLength": 130, "maxLength": 300}, {"const": "ab"}]})"},
        "\"a", "a", "\"");
  check({.json_schema = R"({"anyOf": [{"minItems": 130, "maxItems": 300}, {"const": [1, 2]}]})"},
        "[1", ",1", "]");
}

TEST_F(Forms, Numbers) {
  Schema(R"({"type": "integer", "exclusiveMinimum": -2, "maximum": 10.5})", {"-1", "10"},
         {"-2", "11", "1.5"});
  Schema(R"({"minimum": 0, "exclusiveMinimum": true, "maximum": 1})", {"0.001", "1"},
         {"0", "1.01"});
  Schema(R"({"multipleOf": 5, "minimum": -5, "maximum": 12})", {"-5", "10"}, {"7", "15"});
  Schema(R"({"type": "integer", "minimum": 0})", {"9223372036854775807"}, {"-1"});
}

TEST_F(Forms, Strings) {
  Schema(R"({"minLength": 2, "maxLength": 3})", {R"("é😀")", R"("abc")"},
         {R"("a")", R"("abcd")", "\"a\t\""});
  Schema(R"({"minLength": 2})", {R"("\n\"")"}, {R"("\n")"});
  Schema(R"({"pattern": "^a.c$|\\d"})", {R"("a\"c")", R"("x1y")"},
         {R"("a"c")", R"("a\nc")", R"("xabc")"});
  Schema(R"({"pattern": "^é[a-z]+$", "minLength": 3, "maxLength": 4})", {R"("éab")", R"("éabc")"},
         {R"("éa")", R"("éabcd")"});
  Schema(R"({"format": "date"})", {R"("2024-02-29")"}, {R"("2100-02-29")", R"("2025-04-31")"});
  Schema(R"({"format": "uri", "minLength": 1, "maxLength": 2083})",
         {R"("https://example.com/a?b=%20#c")"}, {R"("a b")"});
}

TEST_F(Forms, KeywordsHoldBesideOneAnother) {
  Schema(R"({"type": "string", "enum": ["a", "bb", 1], "maxLength": 1})", {R"("a")"},
         {R"("bb")", "1"});
  Schema(R"({"$ref": "#/$defs/a~1b", "maximum": 3, "$defs": {"a/b": {"type": "integer"}}})", {"3"},
         {"4", "0.5"});
  Schema(
      R"({"allOf": [{"properties": {"a": {}}}, {"required": ["a"]}], "anyOf": [{"properties": {"a": {"const": 1}}}]})",
      {R"({"a": 1})"}, {"{}", R"({"a": 2})"});
  Schema(R"({"type": "array", "items": {"$ref": "#"}})", {"[[], [[]]]"}, {"[1]"});
  Schema(
      R"({"type": "object", "required": ["k"], "oneOf": [{"properties": {"k": {"const": 1}}}, {"properties": {"k": {"const": 2}}}]})",
      {R"({"k": 2})"}, {R"({"k": 3})"});
}

TEST_F(Forms, WhatCannotBeEnforcedIsRefusedByName) {
  const std::pair<std::string, std::string> cases[] = {
      {R"({"items": {"not": {}}})", R"("not" at #/items)"},
      {R"({"uniqueItems": true})", "uniqueItems"},
      {R"({"if": {}})", "\"if\""},
      {R"({"format": "color"})", "color"},
      {R"({"multipleOf": 0.1})", "multipleOf"},
      {R"({"multipleOf": 3})", "multipleOf"},
      {R"({"minProperties": 2})", "minProperties"},
      {R"({"oneOf": [{"type": "number"}, {"type": "integer"}]})", "oneOf"},
      {R"j({"pattern": "(?=a)"})j", "lookahead"},
      {R"({"pattern": "^(a+b)+$", "maxLength": 9})", "maxLength"},
      {R"({"$ref": "other.json"})", "$ref"},
      {R"({"$ref": "#/missing"})", "#/missing"},
      {R"({"minimum": 1e-9, "maximum": 2e-9})", "minimum"},
      {R"({"type": "text"})", "type"},
      {R"({"type": "string", "const": 1})", "no value satisfies"},
      {"{", "not valid JSON"}};
  for (const auto& [schema, name] : cases) {
    EXPECT_THAT(Refusal({.json_schema = schema}), HasSubstr(name));
  }
  EXPECT_THAT(Refusal({.regex = R"((a)\1)"}), HasSubstr("backreference"));
  EXPECT_THAT(Refusal({.regex = "a^b"}), HasSubstr("anchor"));
  EXPECT_THAT(Refusal({.regex = R"(\h)"}), HasSubstr("\\h"));
  EXPECT_THAT(Refusal({.regex = "(a"}), HasSubstr("not closed"));
}

TEST_F(Forms, SmallSchemasWithHugeGrammarsAreRefused) {
  EXPECT_THAT(Refusal({.regex = "((a{100}){100}){100}"}), HasSubstr("too large"));
  EXPECT_THAT(Refusal({.regex = "(a*){100}"}), HasSubstr("too large"));
  std::string choices = "{}";
  for (int i = 0; i < 40; ++i) choices += R"(, {"anyOf": [{"minimum": 1}, {"maximum": 9}]})";
  EXPECT_THAT(Refusal({.json_schema = "{\"allOf\": [" + choices + "]}"}), HasSubstr("too large"));
}

TEST_F(Forms, RegexAndChoices) {
  Check({.format = {.regex = R"(^(\d{2,3}|[^\s\d]é)?\.x{,1}$)"}}, {"12.", "aé.x", "."},
        {"1.", "12", " é."});
  Check({.format = {.choices = {"a", "a\"\\\n", "[é]*"}}}, {"a", "a\"\\\n", "[é]*"},
        {"", "é", "aa"});
}

std::string RandomRegex(std::mt19937& random, int depth) {
  const Texts atoms = {"a", "b", "c", "[ab]", "[^a]", ""};
  const Texts counts = {"", "", "?", "*", "+", "{2}", "{2,}", "{1,2}", "{0,3}", "{3,}"};
  if (depth == 0) return atoms[random() % atoms.size()];
  std::string regex;
  for (unsigned parts = 1 + random() % 3; parts > 0; --parts) {
    regex += "(" + RandomRegex(random, random() % depth) + ")";
    regex += counts[random() % counts.size()];
    if (parts > 1 && random() % 3 == 0) regex += "|";
  }
  return regex;
}

TEST_F(Forms, RandomRegexesAllowJustWhatTheyMatch) {
  Texts texts = {""};
  for (size_t i = 0; texts[i].size() < 4; ++i) {
    for (const char letter : {'a', 'b', 'c'}) texts.push_back(texts[i] + letter);
  }
  const int seed = testing::UnitTest::GetInstance()->random_seed();
  std::mt19937 random(GTEST_FLAG_GET(shuffle) ? seed : 0);
  for (int i = 0; i < 150 && !HasFailure(); ++i) {
    const ReplyForm form = {.format = {.regex = i == 0 ? "a(bc{1,2})?" : RandomRegex(random, 3)}};
    if (!grammar::ReplyGrammar(form).ok()) continue;  // It is too large.
    Texts allowed, refused;
    for (const std::string& text : texts) {
      grammar::Rules rules;
      const bool matches = grammar::Finds("^(" + form.format.regex + ")$", text, rules).value();
      (matches ? allowed : refused).push_back(text);
    }
    Check(form, allowed, refused);
  }
}

TEST_F(Forms, NoFormatAllowsBytesThatAreNotUtf8) {
  const auto allows = [&](const TextFormat& format, const std::string& bytes) {
    const auto compiled = compiler_->Compile(grammar::ReplyGrammar({.format = format}).value());
    const auto matcher = (*compiled)->Start().value();
    return std::ranges::all_of(bytes, [&](const char& byte) {
      int32_t id = 0;
      while (tokenizer_->Bytes(id) != std::string_view(&byte, 1)) ++id;
      return matcher->Accept(id).ok();
    });
  };
  for (const TextFormat& format : {TextFormat{.regex = R"(".+)"},
                                   {.json_schema = "{}"},
                                   {.json_schema = R"({"type": "string", "maxLength": 3})"},
                                   {.json_schema = R"({"type": "string", "pattern": "a"})"}}) {
    SCOPED_TRACE(format.regex + format.json_schema);
    for (const std::string text : {"\u0080", "\u07FF", "\u0800", "\uFFFF", "\U00010000"}) {
      EXPECT_TRUE(allows(format, '"' + text));
    }
    for (const std::string start : {"\xC1", "\xE0\x9F", "\xED\xA0", "\xF0\x8F", "\xF4\x90"}) {
      EXPECT_FALSE(allows(format, '"' + start));
    }
  }
}

TEST_F(Forms, TheSpaceThatSentencePieceDropsIsNotTheTexts) {
  Use("mistral", "</s>", kMistral);
  Check({.format = {.choices = {" a"}}, .drops_leading_space = true}, {"  a"}, {" a"});
  Check({.format = {.json_schema = "{}"}, .drops_leading_space = true}, {" 1", "1"}, {"  1"});
}

TEST_F(Forms, Reasoning) {
  ReplyForm form = {.thinking = Thinking::kOptional, .reasoning = style_.reasoning};
  EXPECT_THAT(Split(form, "<think>\na\n\nb </\n</think>\n\n\nc\n"),
              ElementsAre("a\n\nb </", "\nc\n"));
  EXPECT_THAT(Split(form, "<thin"), ElementsAre("", "<thin"));
  EXPECT_THAT(Split(form, "a<think>b"), ElementsAre("", "a<think>b"));
  form.format.choices = {"yes"};
  Check(form, {"yes", "<think>no</think>\n\nyes"}, {"<think>no", "<think></think>\n\nno"});
  form.thinking = Thinking::kBegun;
  Check(form, {"no</think>\n\nyes"}, {"yes", "a</think>b</think>\n\nyes"});
  EXPECT_THAT(Split(form, "cut </th"), ElementsAre("cut </th", ""));

  EXPECT_EQ(style_.ThinkingAfter(Encode("a<think>\n"), *tokenizer_), Thinking::kBegun);
  EXPECT_EQ(style_.ThinkingAfter(Encode("<think>\n\n</think>\n\n"), *tokenizer_), Thinking::kNone);
  EXPECT_EQ(style_.ThinkingAfter(Encode("assistant\n"), *tokenizer_), Thinking::kOptional);
}

TEST_F(Forms, HermesCalls) {
  const std::string add =
      "<tool_call>\n"
      R"({"name": "add", "arguments": {"a": "}\"</tool_call>"}})"
      "\n</tool_call>";
  const std::string now =
      "<tool_call>\n"
      R"({"name": "now", "arguments": {}})"
      "\n</tool_call>";
  const std::string whole = "<think>\n<tool_call>\n</think>\n\nI will.\n" + add + "\n" + now;
  ReplyForm form = WithTools();
  form.thinking = Thinking::kOptional;
  Check(form, {"", "a <tool", now, whole},
        {"<tool_call>", now + "a", "<tool_call>\n{\"name\": \"x", "<think>a"});
  EXPECT_THAT(
      Split(form, whole),
      ElementsAre("<tool_call>", "I will.", R"(add {"a": "}\"</tool_call>"})", "now {}", "called"));
  EXPECT_THAT(Split(form, "a\n<tool"), ElementsAre("", "a\n<tool"));
  EXPECT_THAT(Split(form, add.substr(0, 45)), ElementsAre("", "", R"(add {"a")"));

  form.must_call = true;
  form.several_calls = false;
  Check(form, {now, "<think></think>\n\n" + now}, {"", "a" + now, now + "\n" + now});
  form.callable.clear();
  form.must_call = false;
  Check(form, {"a"}, {now});
}

TEST_F(Forms, MistralCalls) {
  Use("mistral", "</s>", kMistral);
  const std::string list =
      R"(a[TOOL_CALLS] [{"name": "now", "arguments": {}}, {"name": "add", "arguments": {"a": ""}}])";
  Check(WithTools(), {"[a]", list}, {"[TOOL_CALLS]", "[INST]"});
  EXPECT_THAT(Split(WithTools(), list),
              ElementsAre("", "a", "now {}", R"(add {"a": ""})", "called"));

  Use("nemo", "</s>", kMistralArgs);
  const std::string marked = "[TOOL_CALLS]now[ARGS]{}[TOOL_CALLS]add[ARGS]{}";
  Check(WithTools(), {marked}, {"[TOOL_CALLS]now"});
  EXPECT_THAT(Split(WithTools(), marked), ElementsAre("", "", "now {}", "add {}", "called"));
}

TEST_F(Forms, LlamaCalls) {
  Use("llama3", "<|eot_id|>", kLlama);
  const std::string call = R"({"name": "now", "parameters": {}})";
  ReplyForm form = WithTools();
  Check(form, {"", "{\"a", "as in " + call, call, "<|python_tag|>" + call},
        {R"({"name": "x"})", call + call});
  EXPECT_THAT(Split(form, "<|python_tag|>" + call), ElementsAre("", "", "now {}", "called"));
  EXPECT_THAT(Split(form, "as in " + call), ElementsAre("", "as in " + call));

  form.format.json_schema = R"({"required": ["name"]})";
  Check(form, {call, R"({"name": "now"})"}, {"a"});
  EXPECT_THAT(Split(form, R"({"name": "now"})"), ElementsAre("", R"({"name": "now"})"));
  EXPECT_THAT(Split(form, call), ElementsAre("", "", "now {}", "called"));
}

TEST_F(Forms, OnlyAStrictToolIsRefusedForItsParameters) {
  ReplyForm form = WithTools();
  form.callable = {{"f", "", R"({"not": {}})"}};
  Check(form,
        {"<tool_call>\n"
         R"({"name": "f", "arguments": {"b": 1}})"
         "\n</tool_call>"},
        {});
  form.callable[0].strict = true;
  EXPECT_THAT(std::string(grammar::ReplyGrammar(form).status().message()),
              HasSubstr("tool \"f\": \"not\""));
}

TEST_F(Forms, AnUnknownStyleOfCallsIsNotMistakenForAKnownOne) {
  Use("qwen", "<|im_end|>", "<tool_call>\n<function={{ f.name }}>");
  EXPECT_EQ(style_.calls, nullptr);
}

}  // namespace
}  // namespace parley
