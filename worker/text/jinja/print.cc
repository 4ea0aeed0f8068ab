#include "worker/text/jinja/print.h"

#include <utf8proc.h>

#include <charconv>
#include <cmath>
#include <list>

#include "common/status.h"
#include "common/unicode.h"
#include "worker/text/jinja/operators.h"

namespace parley::jinja {
namespace {

std::string PrintNumber(const Value& value) {
  if (value.is_integral()) return std::to_string(value.integer());
  if (value.wide_integer()) return std::to_string(*value.wide_integer());
  const double size = std::abs(value.number());
  const bool plain = size == 0 || (size >= 1e-4 && size < 1e16);
  char buffer[32];
  const std::string text(
      buffer, std::to_chars(buffer, std::end(buffer), value.number(),
                            plain ? std::chars_format::fixed : std::chars_format::scientific)
                  .ptr);
  return plain && text.find('.') == std::string::npos ? text + ".0" : text;
}

bool IsPrintable(char32_t character) {
  const utf8proc_category_t category = utf8proc_category(character);
  return character == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

// Writes repr() or JSON, which differ only in their details.
struct Writer {
  absl::Status Write(const Value& value, int depth);
  void WriteString(std::string_view text);
  void WriteEscape(char32_t character);
  absl::Status WriteCollection(const Value& value, int depth);

  bool json = false;
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<std::string> indent;
  std::string comma = ", ", colon = ": ";
  std::string out;
};

void Writer::WriteEscape(char32_t character) {
  const uint32_t code = character;
  if (json && code > 0xFFFF) {
    out += absl::StrFormat("\\u%04x\\u%04x", 0xD7C0 + (code >> 10), 0xDC00 + (code & 0x3FF));
  } else if (json || (code > 0xFF && code <= 0xFFFF)) {
    out += absl::StrFormat("\\u%04x", code);
  } else {
    out += code > 0xFF ? absl::StrFormat("\\U%08x", code) : absl::StrFormat("\\x%02x", code);
  }
}

void Writer::WriteString(std::string_view text) {
  const bool apostrophes_only = text.find('\'') != text.npos && text.find('"') == text.npos;
  const char quote = json || apostrophes_only ? '"' : '\'';
  const std::string_view named = json ? "\\\n\r\t\b\f" : "\\\n\r\t";
  out += quote;
  for (size_t i = 0, next = 0; i < text.size(); i = next) {
    next = NextCharacter(text, i);
    const char32_t character = CharacterAt(text, i);
    if (const size_t name = named.find(text[i]); name != named.npos || text[i] == quote) {
      out += '\\';
      out += text[i] == quote ? quote : "\\nrtbf"[name];
    } else if (json ? character < ' ' || (ensure_ascii && character > '~')
                    : !IsPrintable(character)) {
      WriteEscape(character);
    } else {
      out += text.substr(i, next - i);
    }
  }
  out += quote;
}

absl::Status Writer::WriteCollection(const Value& value, int depth) {
  const char* brackets = !value.is_list() ? "{}" : value.is(Kind::kTuple) && !json ? "()" : "[]";
  std::list<Fields::value_type> fields(value.fields().begin(), value.fields().end());
  if (sort_keys) {
    fields.sort([](auto& a, auto& b) { return Less(a.first, b.first).value_or(false); });
  }
  auto field = fields.begin();
  const auto break_line = [&](int level) {
    if (indent) out += '\n';
    for (int i = 0; indent && i < level && out.size() <= kMaxBytes; ++i) out += *indent;
  };
  const size_t count = value.is_list() ? value.items().size() : fields.size();
  out += brackets[0];
  for (size_t i = 0; i < count; ++i) {
    if (i > 0) out += comma;
    break_line(depth + 1);
    if (!value.is_list()) {
      const bool add_quotes = json && !field->first.is_string();
      if (add_quotes) out += '"';
      RETURN_IF_ERROR(Write(field->first, depth + 1));
      out += add_quotes ? '"' + colon : colon;
    }
    RETURN_IF_ERROR(Write(value.is_list() ? value.items()[i] : (field++)->second, depth + 1));
  }
  if (count > 0) break_line(depth);
  if (count == 1 && brackets[0] == '(') out += ',';
  out += brackets[1];
  return absl::OkStatus();
}

absl::Status Writer::Write(const Value& value, int depth) {
  if (value.is_string()) {
    WriteString(value.str());
  } else if (value.is(Kind::kNone)) {
    out += json ? "null" : "None";
  } else if (value.is(Kind::kBool)) {
    out += value.Truthy() ? (json ? "true" : "True") : (json ? "false" : "False");
  } else if (value.is_number()) {
    out += PrintNumber(value);
  } else if (value.is_list() || value.is(Kind::kDict)) {
    RETURN_IF_ERROR(WriteCollection(value, depth));
  } else if (json) {
    return InvalidArgument("tojson cannot write this %s", value.type_name());
  } else {
    out += value.is(Kind::kUndefined) ? "Undefined" : absl::StrFormat("<%s>", value.type_name());
  }
  return CheckSize(out.size());
}

}  // namespace

void Print(const Value& value, MarkedText& out) {
  if (value.is_string()) {
    out.Append(value.text());
  } else if (!value.is(Kind::kUndefined)) {
    Writer writer;
    writer.Write(value, 0).IgnoreError();  // Only for its size, which the caller checks too.
    out.Append(writer.out, /*marked=*/value.is_list() || value.is(Kind::kDict));
  }
}

Value ToString(const Value& value) {
  if (value.is_string()) return value;
  MarkedText text;
  Print(value, text);
  return Value::String(std::move(text));
}

Result ToJson(const Value& value, const Arguments& arguments) {
  Writer writer{.json = true,
                .ensure_ascii = arguments.Get(0, "ensure_ascii").Truthy(),
                .sort_keys = arguments.Get(3, "sort_keys").Truthy()};
  if (const Value& indent = arguments.Get(1, "indent"); !indent.is_nothing()) {
    ASSIGN_OR_RETURN(const Value spaces, Indentation(indent));
    writer.indent = spaces.str();
    writer.comma = ",";
  }
  if (const Value& separators = arguments.Get(2, "separators"); !separators.is_nothing()) {
    if (!separators.is_list() || separators.items().size() != 2) {
      return InvalidArgument("tojson needs two separators");
    }
    writer.comma = ToString(separators.items()[0]).str();
    writer.colon = ToString(separators.items()[1]).str();
  }
  RETURN_IF_ERROR(writer.Write(value, 0));
  return Value::String(MarkedText(std::move(writer.out), /*marked=*/true));
}

}  // namespace parley::jinja
