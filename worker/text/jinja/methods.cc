#include "worker/text/jinja/methods.h"

#include <utf8proc.h>

#include <algorithm>

#include "common/status.h"
#include "common/unicode.h"
#include "worker/text/jinja/operators.h"
#include "worker/text/jinja/print.h"

namespace parley::jinja {
namespace {

constexpr size_t kNone = std::string::npos;

absl::StatusOr<std::string_view> TextOf(const Value& argument) {
  if (argument.is_string()) return argument.str();
  return InvalidArgument("a string is needed in place of this %s", argument.type_name());
}

// A count of splits or replacements, where a negative or missing one means all.
size_t LimitOf(const Value& argument) {
  return argument.is_integral() ? argument.integer() : kNone;
}

Result Strip(const Value& self, std::string_view name, const Arguments& arguments) {
  const std::string_view text = self.str();
  const Value& set = arguments.Get(0, "chars");
  if (!set.is_nothing()) RETURN_IF_ERROR(TextOf(set).status());
  const auto strips = [&](size_t at) {
    if (set.is_nothing()) return IsSpace(CharacterAt(text, at));
    return set.str().find(text.substr(at, NextCharacter(text, at) - at)) != kNone;
  };
  size_t begin = 0, end = text.size();
  while (name != "rstrip" && begin < end && strips(begin)) begin = NextCharacter(text, begin);
  while (name != "lstrip" && begin < end && strips(PreviousCharacter(text, end))) {
    end = PreviousCharacter(text, end);
  }
  return end - begin == text.size() ? self : Value::String(self.text().Slice(begin, end));
}

absl::Status AddPart(const Value& self, size_t begin, size_t end, Items& parts) {
  parts.push_back(Value::String(self.text().Slice(begin, end)));
  return CheckSize(parts.size() * sizeof(Value));
}

Result SplitAtSpaces(const Value& self, size_t limit) {
  const std::string_view text = self.str();
  const auto skip = [&](size_t at, bool spaces) {
    while (at < text.size() && IsSpace(CharacterAt(text, at)) == spaces) {
      at = NextCharacter(text, at);
    }
    return at;
  };
  Items parts;
  for (size_t begin = 0, end = 0; (begin = skip(end, true)) < text.size();) {
    end = parts.size() == limit ? text.size() : skip(begin, false);
    RETURN_IF_ERROR(AddPart(self, begin, end, parts));
  }
  return Value::List(std::move(parts));
}

Result Split(const Value& self, std::string_view name, const Arguments& arguments) {
  const size_t limit = LimitOf(arguments.Get(1, "maxsplit"));
  const bool forward = name == "split";
  if (arguments.Get(0, "sep").is_nothing() && (forward || limit == kNone)) {
    return SplitAtSpaces(self, limit);
  }
  ASSIGN_OR_RETURN(const std::string_view separator, TextOf(arguments.Get(0, "sep")));
  if (separator.empty()) return InvalidArgument("cannot split at an empty separator");
  Items parts;
  size_t begin = 0, end = self.str().size();
  while (parts.size() < limit) {
    const std::string_view rest = std::string_view(self.str()).substr(0, end);
    const size_t at = forward ? rest.find(separator, begin) : rest.rfind(separator);
    if (at == kNone) break;
    const size_t after = at + separator.size();
    RETURN_IF_ERROR(AddPart(self, forward ? begin : after, forward ? at : end, parts));
    (forward ? begin : end) = forward ? after : at;
  }
  RETURN_IF_ERROR(AddPart(self, begin, end, parts));
  if (!forward) std::reverse(parts.begin(), parts.end());
  return Value::List(std::move(parts));
}

Result SplitLines(const Value& self, std::string_view /*name*/, const Arguments& arguments) {
  constexpr std::u32string_view kBreaks = U"\n\r\v\f\x1C\x1D\x1E\x85\u2028\u2029";
  const std::string_view text = self.str();
  const bool keep_ends = arguments.Get(0, "keepends").Truthy();
  Items lines;
  size_t begin = 0;
  for (size_t at = 0, next = 0; at < text.size(); at = next) {
    next = text.substr(at, 2) == "\r\n" ? at + 2 : NextCharacter(text, at);
    if (kBreaks.find(CharacterAt(text, at)) == kNone) continue;
    RETURN_IF_ERROR(AddPart(self, begin, keep_ends ? next : at, lines));
    begin = next;
  }
  if (begin < text.size()) RETURN_IF_ERROR(AddPart(self, begin, text.size(), lines));
  return Value::List(std::move(lines));
}

Result HasAffix(const Value& self, std::string_view name, const Arguments& arguments) {
  if (arguments.positional.size() != 1) return InvalidArgument("%s takes one argument", name);
  const Value& given = arguments.Get(0);
  for (const Value& option : given.is(Kind::kTuple) ? given.items() : arguments.positional) {
    ASSIGN_OR_RETURN(const std::string_view affix, TextOf(option));
    if (name == "startswith" ? self.str().starts_with(affix) : self.str().ends_with(affix)) {
      return Value::Bool(true);
    }
  }
  return Value::Bool(false);
}

Result ChangeCase(const Value& self, std::string_view name, const Arguments& /*arguments*/) {
  const std::string_view text = self.str();
  MarkedText out;
  bool in_word = false;
  for (size_t i = 0; i < text.size(); i = NextCharacter(text, i)) {
    const int32_t character = CharacterAt(text, i);
    const bool upper =
        name == "upper" || (name == "capitalize" && i == 0) || (name == "title" && !in_word);
    in_word = utf8proc_toupper(character) != utf8proc_tolower(character);
    out.Append(ToUtf8(upper ? utf8proc_toupper(character) : utf8proc_tolower(character)),
               self.text().Touches(i, i + 1));
  }
  return Value::String(std::move(out));
}

Result Replace(const Value& self, std::string_view /*name*/, const Arguments& arguments) {
  ASSIGN_OR_RETURN(const std::string_view from, TextOf(arguments.Get(0, "old")));
  const Value& to = arguments.Get(1, "new");
  RETURN_IF_ERROR(TextOf(to).status());
  MarkedText out;
  size_t copied = 0, at = 0;
  for (size_t left = LimitOf(arguments.Get(2, "count"));
       left > 0 && (at = self.str().find(from, at)) != kNone; --left) {
    out.Append(self.text(), copied, at);
    out.Append(to.text());
    RETURN_IF_ERROR(CheckSize(out.size()));
    copied = at + from.size();
    at = from.empty() ? NextCharacter(self.str(), at) : copied;
  }
  out.Append(self.text(), copied, self.str().size());
  return Value::String(std::move(out));
}

Result Search(const Value& self, std::string_view name, const Arguments& arguments) {
  if (arguments.positional.size() != 1) return InvalidArgument("%s takes one argument", name);
  ASSIGN_OR_RETURN(const std::string_view part, TextOf(arguments.Get(0)));
  const std::string_view text = self.str();
  size_t at = name == "rfind" ? text.rfind(part) : text.find(part);
  if (name != "count")
    return Value::Integer(at == kNone ? -1 : CountCharacters(text.substr(0, at)));
  if (part.empty()) return Value::Integer(CountCharacters(text) + 1);
  int64_t count = 0;
  for (; at != kNone; at = text.find(part, at + part.size())) ++count;
  return Value::Integer(count);
}

Result Join(const Value& self, std::string_view /*name*/, const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Value list, Iterate(arguments.Get(0)));
  MarkedText out;
  for (const Value& item : list.items()) {
    if (&item != list.items().data()) out.Append(self.text());
    Print(item, out);
    RETURN_IF_ERROR(CheckSize(out.size()));
  }
  return Value::String(std::move(out));
}

Result FormatWithBraces(const Value& self, std::string_view /*name*/, const Arguments& arguments) {
  const std::string_view text = self.str();
  MarkedText out;
  size_t copied = 0, next_argument = 0;
  for (size_t at; (at = text.find_first_of("{}", copied)) != kNone;) {
    const bool doubled = at + 1 < text.size() && text[at + 1] == text[at];
    out.Append(self.text(), copied, doubled ? at + 1 : at);
    copied = at + 2;
    if (doubled) continue;
    const size_t close = text.find_first_of("}:!", at + 1);
    if (text[at] != '{' || close == kNone || text[close] != '}') {
      return InvalidArgument("format supports only {}, {0} and {name}");
    }
    const std::string_view field = text.substr(at + 1, close - at - 1);
    const size_t index = field.empty()       ? next_argument++
                         : field.size() == 1 ? field[0] - '0'
                                             : kNone;
    const Value& value = arguments.Get(index, field);
    if (value.is(Kind::kUndefined) && index >= arguments.positional.size()) {
      return InvalidArgument("format has no value for {%s}", field);
    }
    Print(value, out);
    RETURN_IF_ERROR(CheckSize(out.size()));
    copied = close + 1;
  }
  out.Append(self.text(), copied, text.size());
  return Value::String(std::move(out));
}

Result ListFields(const Value& self, std::string_view name, const Arguments& /*arguments*/) {
  Items items;
  for (const auto& [key, value] : self.fields()) {
    if (name == "items") {
      ASSIGN_OR_RETURN(items.emplace_back(), Value::List({key, value}, Kind::kTuple));
    } else {
      items.push_back(name == "keys" ? key : value);
    }
  }
  return Value::List(std::move(items));
}

Result GetField(const Value& self, std::string_view /*name*/, const Arguments& arguments) {
  if (const Value* found = self.Find(arguments.Get(0))) return *found;
  return arguments.positional.size() > 1 ? arguments.Get(1) : Value::None();
}

Result IndexOf(const Value& self, std::string_view /*name*/, const Arguments& arguments) {
  const auto found = std::find(self.items().begin(), self.items().end(), arguments.Get(0));
  if (found == self.items().end()) return InvalidArgument("index found no such item");
  return Value::Integer(found - self.items().begin());
}

struct Method {
  Kind kind;
  std::string_view name;
  Result (*call)(const Value& self, std::string_view name, const Arguments& arguments);
};

constexpr Method kMethods[] = {
    {Kind::kDict, "get", GetField},
    {Kind::kDict, "items", ListFields},
    {Kind::kDict, "keys", ListFields},
    {Kind::kDict, "values", ListFields},
    {Kind::kList, "index", IndexOf},
    {Kind::kString, "capitalize", ChangeCase},
    {Kind::kString, "count", Search},
    {Kind::kString, "endswith", HasAffix},
    {Kind::kString, "find", Search},
    {Kind::kString, "format", FormatWithBraces},
    {Kind::kString, "join", Join},
    {Kind::kString, "lower", ChangeCase},
    {Kind::kString, "lstrip", Strip},
    {Kind::kString, "replace", Replace},
    {Kind::kString, "rfind", Search},
    {Kind::kString, "rsplit", Split},
    {Kind::kString, "rstrip", Strip},
    {Kind::kString, "split", Split},
    {Kind::kString, "splitlines", SplitLines},
    {Kind::kString, "startswith", HasAffix},
    {Kind::kString, "strip", Strip},
    {Kind::kString, "title", ChangeCase},
    {Kind::kString, "upper", ChangeCase},
};

const Method* FindMethod(const Value& object, std::string_view name) {
  for (const Method& method : kMethods) {
    if (object.is(method.kind) && method.name == name) return &method;
  }
  return nullptr;
}

}  // namespace

bool HasMethod(const Value& object, std::string_view name) {
  return FindMethod(object, name) != nullptr;
}

Result CallMethod(const Value& object, std::string_view name, const Arguments& arguments) {
  if (const Method* method = FindMethod(object, name)) return method->call(object, name, arguments);
  return InvalidArgument("this %s has no method \"%s\" that is supported", object.type_name(),
                         name);
}

Result FormatWithPercent(const MarkedText& format, const Items& values) {
  MarkedText out;
  size_t copied = 0, used = 0;
  for (size_t at; (at = format.str().find('%', copied)) != kNone; copied = at + 2) {
    const char type = format.str()[at + 1];
    out.Append(format, copied, type == '%' ? at + 1 : at);
    if (type == '%') continue;
    if (used == values.size()) return InvalidArgument("the format has too few values");
    if (type != 's' && (type != 'd' || !values[used].is(Kind::kInteger))) {
      return InvalidArgument("a format supports only %%s, and %%d with an integer");
    }
    Print(values[used++], out);
    RETURN_IF_ERROR(CheckSize(out.size()));
  }
  out.Append(format, copied, format.size());
  return Value::String(std::move(out));
}

bool IsSpace(char32_t character) {
  return IsWhiteSpace(character) || (character >= 0x1C && character <= 0x1F);
}

size_t EndWithoutSpace(std::string_view text) {
  size_t end = text.size();
  while (end > 0 && IsSpace(CharacterAt(text, PreviousCharacter(text, end)))) {
    end = PreviousCharacter(text, end);
  }
  return end;
}

}  // namespace parley::jinja
