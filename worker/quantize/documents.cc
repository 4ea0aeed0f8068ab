#include "worker/quantize/documents.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "common/json.h"
#include "common/status.h"
#include "common/text_file.h"
#include "common/unicode.h"

namespace parley {
namespace {

JsonView FirstOf(JsonView object, std::initializer_list<std::string_view> keys) {
  for (const std::string_view key : keys) {
    if (!object[key].is_null()) return object[key];
  }
  return {};
}

std::string TextOf(JsonView value) { return std::string(value.string().value_or("")); }

bool IsBlank(const std::string& text) { return absl::StripAsciiWhitespace(text).empty(); }

// ShareGPT has its own names for the roles.
std::string RoleOf(JsonView message) {
  const std::string role = TextOf(FirstOf(message, {"role", "from"}));
  if (role == "human") return "user";
  return role == "gpt" ? "assistant" : role;
}

absl::StatusOr<Message> ReadMessage(JsonView json) {
  const JsonView content = FirstOf(json, {"content", "value"});
  Message message{.role = RoleOf(json),
                  .content = TextOf(content),
                  .reasoning = TextOf(FirstOf(json, {"reasoning", "reasoning_content"})),
                  .tool_call_id = TextOf(json["tool_call_id"])};
  for (const JsonView part : content.items()) message.content += TextOf(part["text"]);
  for (const JsonView call : json["tool_calls"].items()) {
    const JsonView function = call["function"].is_null() ? call : call["function"];
    const JsonView arguments = function["arguments"];
    message.tool_calls.push_back(
        {TextOf(call["id"]), TextOf(function["name"]),
         arguments.is_object() ? arguments.Minified() : TextOf(arguments)});
  }
  if (message.role.empty()) return InvalidArgument("a message has no \"role\"");
  if (!content.string() && !content.is_array() && message.tool_calls.empty()) {
    return InvalidArgument("a message has no text in its \"content\"");
  }
  return message;
}

absl::Status AddMessages(JsonView list, Document& document) {
  for (const JsonView item : list.items()) {
    ASSIGN_OR_RETURN(document.messages.emplace_back(), ReadMessage(item));
  }
  return absl::OkStatus();
}

absl::Status AddTokens(JsonView list, Document& document) {
  for (const JsonView item : list.items()) {
    const int64_t id = item.integer().value_or(-1);
    if (id < 0 || id > INT32_MAX) return InvalidArgument("%s is not a token id", item.Minified());
    document.tokens.push_back(static_cast<int32_t>(id));
  }
  return absl::OkStatus();
}

absl::Status UnknownRecord(JsonView record) {
  std::vector<std::string> keys;
  for (const auto& [key, value] : record.fields()) keys.push_back("\"" + std::string(key) + "\"");
  return InvalidArgument(
      "a record needs \"text\", \"prompt\", \"instruction\", \"question\", \"messages\", "
      "\"conversations\" or \"input_ids\"; this one %s",
      keys.empty() ? "has none" : "has " + absl::StrJoin(keys, ", "));
}

absl::Status ReadRecord(JsonView record, Document& document) {
  const JsonView chat = record.is_array() ? record : FirstOf(record, {"messages", "conversations"});
  const JsonView text = record.string() ? record : FirstOf(record, {"text", "content"});
  const JsonView tokens = FirstOf(record, {"input_ids", "token_ids"});
  const JsonView prompt = record["prompt"];
  const JsonView task = FirstOf(record, {"instruction", "question"});
  const JsonView answer = FirstOf(record, {"completion", "response", "output", "answer", "chosen"});
  for (const JsonView tool : record["tools"].items()) document.tools.push_back(tool.Minified());

  if (chat.is_array()) return AddMessages(chat, document);
  if (tokens.is_array()) return AddTokens(tokens, document);
  if (prompt.is_array()) {
    RETURN_IF_ERROR(AddMessages(prompt, document));
    return AddMessages(answer, document);
  }
  if (text.string()) {
    document.text = TextOf(text);
  } else if (prompt.string()) {
    document.text = TextOf(prompt) + TextOf(answer);
  } else if (task.string()) {
    const std::string input = TextOf(FirstOf(record, {"input", "context"}));
    const std::string request = TextOf(task) + (input.empty() ? "" : "\n\n" + input);
    document.messages = {{"user", request}};
    if (answer.string()) document.messages.push_back({"assistant", TextOf(answer)});
    document.plain_form = request + "\n\n" + TextOf(answer);
  } else {
    return UnknownRecord(record);
  }
  return absl::OkStatus();
}

class Reader {
 public:
  explicit Reader(size_t text_bytes) : text_bytes_(text_bytes) {}

  // Cuts after a line where it can, else before a word, else anywhere.
  void AddText(std::string_view text, const std::string& place) {
    while (!text.empty()) {
      size_t end = text.size();
      if (end > text_bytes_) {
        const std::string_view tail = text.substr(text_bytes_ / 2, text_bytes_ / 2);
        size_t cut = tail.rfind('\n') + 1;
        if (cut == 0) cut = std::min(tail.rfind(' '), tail.size());
        end = NextCharacter(text, text_bytes_ / 2 + cut - 1);
      }
      const std::string piece(text.substr(0, end));
      if (!IsBlank(piece)) documents_.push_back({place, piece});
      text.remove_prefix(end);
    }
  }

  absl::Status AddRecord(JsonView record, const std::string& place) {
    Document document{place};
    RETURN_IF_ERROR(WithContext(ReadRecord(record, document), place));
    AddText(document.text, place);
    if (!document.messages.empty() || !document.tokens.empty()) {
      documents_.push_back(std::move(document));
    }
    return absl::OkStatus();
  }

  absl::Status AddJsonLines(const std::string& text) {
    int number = 0;
    for (const absl::string_view line : absl::StrSplit(text, '\n')) {
      const std::string place = absl::StrFormat("line %d", ++number);
      if (absl::StripAsciiWhitespace(line).empty()) continue;
      const auto json = JsonDocument::Parse({line.data(), line.size()});
      RETURN_IF_ERROR(WithContext(json.status(), place));
      RETURN_IF_ERROR(AddRecord(json->root(), place));
    }
    return absl::OkStatus();
  }

  // A list of messages is one record, not several.
  absl::Status AddJson(JsonView root) {
    const std::vector<JsonView> records = root.items();
    if (!root.is_array() || (!records.empty() && !RoleOf(records[0]).empty())) {
      return AddRecord(root, "record 1");
    }
    for (size_t i = 0; i < records.size(); ++i) {
      RETURN_IF_ERROR(AddRecord(records[i], absl::StrFormat("record %d", i + 1)));
    }
    return absl::OkStatus();
  }

  std::vector<Document>& documents() { return documents_; }

 private:
  const size_t text_bytes_;
  std::vector<Document> documents_;
};

// Files are often misnamed, so the first line counts as well as the name.
bool HoldsJsonLines(const std::string& text, const std::string& extension) {
  const absl::string_view rest = absl::StripLeadingAsciiWhitespace(text);
  const auto first = JsonDocument::Parse({rest.data(), std::min(rest.find('\n'), rest.size())});
  return extension == ".jsonl" || extension == ".ndjson" ||
         (first.ok() && (first->root().is_object() || extension == ".json"));
}

}  // namespace

absl::StatusOr<std::vector<Document>> ReadDocuments(const std::filesystem::path& file,
                                                    size_t text_bytes) {
  ASSIGN_OR_RETURN(std::string text, ReadTextFile(file));
  if (text.find('\0') != std::string::npos) {
    return InvalidArgument("%s holds a zero byte; save it as UTF-8 text", file.string());
  }
  absl::StrReplaceAll({{"\r\n", "\n"}, {"\r", "\n"}}, &text);
  const std::string extension = absl::AsciiStrToLower(file.extension().string());
  const absl::StatusOr<JsonDocument> whole = JsonDocument::Parse(text);
  Reader reader(text_bytes);
  absl::Status status;
  if (whole.ok() && (whole->root().is_array() || whole->root().is_object())) {
    status = reader.AddJson(whole->root());
  } else if (HoldsJsonLines(text, extension)) {
    status = reader.AddJsonLines(text);
  } else if (extension == ".json") {
    return JsonDocument::Read(file).status();  // That says where the mistake is.
  } else {
    reader.AddText(text, "its text");
  }
  RETURN_IF_ERROR(WithContext(status, file.string()));
  if (reader.documents().empty()) return InvalidArgument("%s holds no text", file.string());
  return std::move(reader.documents());
}

}  // namespace parley
