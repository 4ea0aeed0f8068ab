#include "worker/text/chat_template.h"

#include <algorithm>

#include "common/status.h"
#include "common/text_file.h"
#include "common/unicode.h"
#include "worker/text/jinja/template.h"
#include "worker/text/tokenizer_config.h"

namespace parley {

struct ParsedTemplate {
  std::string source;
  jinja::Template program;
};

namespace {

namespace fs = std::filesystem;
using jinja::Fields;
using jinja::Items;
using jinja::Kind;
using jinja::Result;
using jinja::Value;

// Phi's templates spell special tokens with these, as in '<|' + role + '|>'.
constexpr std::string_view kPlainRoles[] = {"system",    "user",     "assistant", "tool",
                                            "developer", "function", "ipython"};

void Put(Fields& fields, std::string_view name, Value value) {
  jinja::Assign(fields, Value::String(name), std::move(value));
}

absl::Status PutText(Fields& fields, std::string_view name, std::string_view text,
                     bool marked = true) {
  Put(fields, name, Value::String(text, marked));
  return WithContext(CheckUtf8(text), name);
}

Result FromJsonText(std::string_view text) {
  ASSIGN_OR_RETURN(const JsonDocument document, JsonDocument::Parse(text));
  return Value::FromJson(document.root());
}

Result FromJsonObject(std::string_view text) {
  ASSIGN_OR_RETURN(Value value, FromJsonText(text));
  if (!value.is(Kind::kDict)) return InvalidArgument("not a JSON object");
  return value;
}

template <typename Sequence, typename Convert>
Result ListOf(std::string_view name, const Sequence& sequence, Convert convert) {
  Items items;
  for (const auto& element : sequence) {
    Result item = convert(element);
    if (!item.ok())
      return WithContext(item.status(), absl::StrFormat("%s[%d]", name, items.size()));
    items.push_back(*std::move(item));
  }
  return Value::List(std::move(items));
}

Result FromToolCall(const ToolCall& call) {
  Fields function, fields;
  RETURN_IF_ERROR(PutText(function, "name", call.name));
  const Result arguments = FromJsonText(call.arguments.empty() ? "{}" : call.arguments);
  RETURN_IF_ERROR(WithContext(arguments.status(), "arguments"));
  Put(function, "arguments", *arguments);
  if (!call.id.empty()) RETURN_IF_ERROR(PutText(fields, "id", call.id));
  Put(fields, "type", Value::String("function"));
  ASSIGN_OR_RETURN(Value described, Value::Dict(std::move(function)));
  Put(fields, "function", std::move(described));
  return Value::Dict(std::move(fields));
}

// Empty optional fields are left out, since templates ask whether they are there.
Result FromMessage(const Message& message) {
  Fields fields;
  const bool plain = std::count(std::begin(kPlainRoles), std::end(kPlainRoles), message.role) > 0;
  RETURN_IF_ERROR(PutText(fields, "role", message.role, /*marked=*/!plain));
  RETURN_IF_ERROR(PutText(fields, "content", message.content));
  if (!message.reasoning.empty()) {
    RETURN_IF_ERROR(PutText(fields, "reasoning_content", message.reasoning));
    Put(fields, "thinking", fields.back().second);  // Templates know it by either name.
  }
  if (!message.tool_calls.empty()) {
    ASSIGN_OR_RETURN(Value calls, ListOf("tool_calls", message.tool_calls, FromToolCall));
    Put(fields, "tool_calls", std::move(calls));
  }
  if (!message.tool_call_id.empty()) {
    RETURN_IF_ERROR(PutText(fields, "tool_call_id", message.tool_call_id));
  }
  return Value::Dict(std::move(fields));
}

absl::StatusOr<Fields> MakeVariables(const Chat& chat, const TokenizerConfig& config) {
  Fields variables;
  for (const auto& [name, token] : config.named_tokens) {
    Put(variables, name, Value::String(token.content));
  }
  ASSIGN_OR_RETURN(Value messages, ListOf("messages", chat.messages, FromMessage));
  ASSIGN_OR_RETURN(Value tools, ListOf("tools", chat.tools, FromJsonObject));
  Put(variables, "messages", std::move(messages));
  Put(variables, "tools", chat.tools.empty() ? Value::None() : std::move(tools));
  Put(variables, "add_generation_prompt", Value::Bool(chat.add_generation_prompt));

  const Result extra = FromJsonObject(chat.variables.empty() ? "{}" : chat.variables);
  RETURN_IF_ERROR(WithContext(extra.status(), "the template's variables"));
  for (const auto& field : extra->fields()) {
    for (const auto& own : variables) {
      if (own.first == field.first) {
        return InvalidArgument("the template variable \"%s\" cannot be set", own.first.str());
      }
    }
  }
  variables.insert(variables.end(), extra->fields().begin(), extra->fields().end());
  if (extra->Find(Value::String("documents")) == nullptr)
    Put(variables, "documents", Value::None());
  return variables;
}

using TemplateOrNull = absl::StatusOr<std::unique_ptr<const ParsedTemplate>>;

TemplateOrNull Compile(std::string_view source, std::string_view origin) {
  if (source.find_first_not_of(" \t\r\n") == std::string_view::npos) {
    return InvalidArgument("%s is empty", origin);
  }
  absl::StatusOr<jinja::Template> parsed = jinja::Template::Parse(source);
  RETURN_IF_ERROR(WithContext(parsed.status(), origin));
  return std::make_unique<const ParsedTemplate>(
      ParsedTemplate{std::string(source), *std::move(parsed)});
}

TemplateOrNull CompileFile(const fs::path& file) {
  ASSIGN_OR_RETURN(const std::string source, ReadTextFile(file));
  return Compile(source, file.string());
}

// A file outranks tokenizer_config.json.
TemplateOrNull FindTemplate(const TokenizerConfig& config, const std::string& name,
                            const fs::path& file) {
  if (IsPresent(config.folder / file)) return CompileFile(config.folder / file);
  const auto found = config.chat_templates.find(name);
  if (found == config.chat_templates.end() || found->second.empty()) return nullptr;
  return Compile(found->second,
                 "the chat template in " + (config.folder / "tokenizer_config.json").string());
}

}  // namespace

std::string ToolJson(const Tool& tool) {
  return absl::StrFormat(
      R"({"type": "function", "function": {"name": %s, "description": %s, "parameters": %s}})",
      JsonString(tool.name), JsonString(tool.description),
      tool.parameters.empty() ? R"({"type": "object", "properties": {}})" : tool.parameters);
}

ChatTemplate::ChatTemplate(const Tokenizer& tokenizer) : tokenizer_(tokenizer) {}
ChatTemplate::~ChatTemplate() = default;

absl::StatusOr<std::unique_ptr<const ChatTemplate>> ChatTemplate::Load(const Tokenizer& tokenizer,
                                                                       const fs::path& file) {
  std::unique_ptr<ChatTemplate> loaded(new ChatTemplate(tokenizer));
  if (!file.empty()) {
    ASSIGN_OR_RETURN(loaded->default_, CompileFile(file));
    return loaded;
  }
  const TokenizerConfig& config = tokenizer.config();
  ASSIGN_OR_RETURN(loaded->default_, FindTemplate(config, "default", "chat_template.jinja"));
  ASSIGN_OR_RETURN(loaded->tool_use_,
                   FindTemplate(config, "tool_use", "additional_chat_templates/tool_use.jinja"));
  if (loaded->default_ == nullptr) {
    return absl::NotFoundError("the model has no chat template; name one with --chat-template");
  }
  return loaded;
}

absl::StatusOr<std::unique_ptr<const ChatTemplate>> ChatTemplate::Parse(const Tokenizer& tokenizer,
                                                                        std::string_view source) {
  std::unique_ptr<ChatTemplate> parsed(new ChatTemplate(tokenizer));
  ASSIGN_OR_RETURN(parsed->default_, Compile(source, "the chat template"));
  return parsed;
}

absl::StatusOr<MarkedText> ChatTemplate::Render(const Chat& chat) const {
  ASSIGN_OR_RETURN(Fields variables, MakeVariables(chat, tokenizer_.config()));
  const ParsedTemplate& chosen = tool_use_ && !chat.tools.empty() ? *tool_use_ : *default_;
  absl::StatusOr<MarkedText> text = chosen.program.Render(std::move(variables), chat.today);
  RETURN_IF_ERROR(WithContext(text.status(), "the chat template"));
  return text;
}

bool ChatTemplate::Mentions(std::string_view text) const {
  return default_->source.find(text) != std::string::npos;
}

absl::StatusOr<Encoding> ChatTemplate::Encode(const Chat& chat, const Encoding* previous) const {
  ASSIGN_OR_RETURN(const MarkedText text, Render(chat));
  return tokenizer_.EncodeMarked(text, previous);
}

}  // namespace parley
