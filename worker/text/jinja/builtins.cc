#include "worker/text/jinja/builtins.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <list>

#include "absl/strings/numbers.h"
#include "common/status.h"
#include "common/unicode.h"
#include "worker/text/jinja/methods.h"
#include "worker/text/jinja/operators.h"
#include "worker/text/jinja/print.h"

namespace parley::jinja {
namespace {

using Name = std::string_view;

Arguments DropFirst(const Arguments& arguments, size_t count) {
  const Items& all = arguments.positional;
  return {Items(all.begin() + std::min(count, all.size()), all.end()), arguments.named};
}

// Follows a path such as "function.name" or "0". An undefined path gives the item itself.
Result Follow(Value item, const Value& path) {
  if (path.is_nothing()) return item;
  if (!path.is_string()) return GetItem(item, path);
  ASSIGN_OR_RETURN(const Value steps, CallMethod(path, "split", {{Value::String(".")}}));
  for (const Value& step : steps.items()) {
    int64_t index = 0;
    const bool numeric = absl::SimpleAtoi(step.str(), &index);
    ASSIGN_OR_RETURN(item, GetItem(item, numeric ? Value::Integer(index) : step));
  }
  return item;
}

Result Length(Name /*name*/, const Value& input, const Arguments& /*arguments*/) {
  if (input.is_string()) {
    return Value::Integer(CountCharacters(input.str()));
  }
  if (input.is(Kind::kDict)) return Value::Integer(input.fields().size());
  if (input.is_list()) return Value::Integer(input.items().size());
  if (input.is(Kind::kUndefined)) return Value::Integer(0);
  return InvalidArgument("this %s has no length", input.type_name());
}

Result Default(Name /*name*/, const Value& input, const Arguments& arguments) {
  if (arguments.Get(1, "boolean").Truthy() ? input.Truthy() : !input.is(Kind::kUndefined)) {
    return input;
  }
  const bool given = !arguments.positional.empty() || !arguments.named.empty();
  return given ? arguments.Get(0, "default_value") : Value::String("");
}

Result StringMethod(Name name, const Value& input, const Arguments& arguments) {
  if (name == "string" || name == "safe") return ToString(input);
  if (name == "format") return FormatWithPercent(ToString(input).text(), arguments.positional);
  Arguments converted = arguments;
  for (size_t i = 0; name == "replace" && i < std::min<size_t>(2, converted.positional.size());
       ++i) {
    converted.positional[i] = ToString(converted.positional[i]);
  }
  return CallMethod(ToString(input), name == "trim" ? "strip" : name, converted);
}

// Unlike Python's method, the filter starts a word only after white space or one of -({[<.
Result Title(Name /*name*/, const Value& input, const Arguments& /*arguments*/) {
  ASSIGN_OR_RETURN(const Value characters, Iterate(ToString(input)));
  MarkedText out;
  bool starts_word = true;
  for (const Value& character : characters.items()) {
    ASSIGN_OR_RETURN(const Value cased, CallMethod(character, starts_word ? "upper" : "lower", {}));
    out.Append(cased.text());
    starts_word = IsSpace(CharacterAt(character.str(), 0)) ||
                  character.str().find_first_of("-({[<") != std::string::npos;
  }
  return Value::String(std::move(out));
}

Result Indent(Name /*name*/, const Value& input, const Arguments& arguments) {
  const Value& width = arguments.Get(0, "width");
  ASSIGN_OR_RETURN(const Value indent, Indentation(width.is_nothing() ? Value::Integer(4) : width));
  ASSIGN_OR_RETURN(const Value ended, Calculate("+", input, Value::String("\n")));
  ASSIGN_OR_RETURN(const Value lines, CallMethod(ended, "splitlines", {}));
  MarkedText out;
  for (const Value& line : lines.items()) {
    const bool first = &line == lines.items().data();
    if (!first) out.Append("\n");
    if (first ? arguments.Get(1, "first").Truthy()
              : line.Truthy() || arguments.Get(2, "blank").Truthy()) {
      out.Append(indent.text());
    }
    out.Append(line.text());
    RETURN_IF_ERROR(CheckSize(out.size()));
  }
  return Value::String(std::move(out));
}

Result ToNumber(Name name, const Value& input, const Arguments& arguments) {
  if (input.is(Kind::kUndefined)) return InvalidArgument("an undefined value is not a number");
  if (name == "int" && input.is_integral()) return Value::Integer(input.integer());
  if (int64_t whole = 0;
      name == "int" && input.is_string() && absl::SimpleAtoi(input.str(), &whole)) {
    return Value::Integer(whole);
  }
  double number = input.is_number() ? input.number() : 0;
  const bool valid =
      input.is_number() || (input.is_string() && absl::SimpleAtod(input.str(), &number));
  if (!valid || (name == "int" && !(std::abs(number) < 0x1p63))) {
    if (!arguments.Get(0, "default").is(Kind::kUndefined)) return arguments.Get(0, "default");
    number = 0;
  }
  return name == "int" ? Value::Integer(static_cast<int64_t>(number)) : Value::Float(number);
}

Result Absolute(Name /*name*/, const Value& input, const Arguments& /*arguments*/) {
  ASSIGN_OR_RETURN(const bool negative, Less(input, Value::Integer(0)));
  return Calculate("*", input, Value::Integer(negative ? -1 : 1));
}

Result Json(Name /*name*/, const Value& input, const Arguments& arguments) {
  return ToJson(input, arguments);
}

Result Pairs(Name /*name*/, const Value& input, const Arguments& /*arguments*/) {
  return input.is(Kind::kUndefined) ? Value::List({}) : CallMethod(input, "items", {});
}

Result Rearrange(Name name, const Value& input, const Arguments& /*arguments*/) {
  ASSIGN_OR_RETURN(const Value list, input.is_string() && name != "list" ? input : Iterate(input));
  if (name == "list") return Value::List(list.items());
  if (name == "reverse") return GetSlice(list, Value::None(), Value::None(), Value::Integer(-1));
  return GetItem(list, Value::Integer(name == "first" ? 0 : -1));
}

Result Select(Name name, const Value& input, const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Value list, Iterate(input.Truthy() ? input : Value()));
  const size_t test_index = name.ends_with("attr") ? 1 : 0;
  const Value& test = arguments.Get(test_index);
  const Arguments rest = DropFirst(arguments, test_index + 1);
  Items kept;
  for (const Value& item : list.items()) {
    ASSIGN_OR_RETURN(const Value tested,
                     Follow(item, test_index == 1 ? arguments.Get(0) : Value()));
    ASSIGN_OR_RETURN(const bool passes,
                     test.is_string() ? ApplyTest(test.str(), tested, rest) : tested.Truthy());
    if (passes == name.starts_with("select")) kept.push_back(item);
  }
  return Value::List(std::move(kept));
}

Result Map(Name /*name*/, const Value& input, const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Value list, Iterate(input.Truthy() ? input : Value()));
  const Value filter = ToString(arguments.Get(0));
  if (filter.str() == "map") return InvalidArgument("map cannot apply map");
  const Arguments rest = DropFirst(arguments, 1);
  Items items;
  size_t weight = 0;
  for (const Value& item : list.items()) {
    ASSIGN_OR_RETURN(const Value mapped, arguments.positional.empty()
                                             ? Follow(item, arguments.Get(0, "attribute"))
                                             : ApplyFilter(filter.str(), item, rest));
    items.push_back(mapped.is(Kind::kUndefined) ? arguments.Get(SIZE_MAX, "default") : mapped);
    RETURN_IF_ERROR(CheckSize(weight += mapped.weight()));
  }
  return Value::List(std::move(items));
}

Result Join(Name /*name*/, const Value& input, const Arguments& arguments) {
  const Arguments path{{}, {{Value::String("attribute"), arguments.Get(1, "attribute")}}};
  ASSIGN_OR_RETURN(const Value all, Iterate(input));
  ASSIGN_OR_RETURN(const Value parts, Map("map", all, path));
  return CallMethod(ToString(arguments.Get(0, "d")), "join", {{parts}});
}

Result Sum(Name /*name*/, const Value& input, const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Value list, Iterate(input));
  Value sum = arguments.Get(1, "start").is_number() ? arguments.Get(1, "start") : Value::Integer(0);
  for (const Value& item : list.items()) {
    ASSIGN_OR_RETURN(const Value term, Follow(item, arguments.Get(0, "attribute")));
    ASSIGN_OR_RETURN(sum, Calculate("+", sum, term));
  }
  return sum;
}

// sort, dictsort, unique, min and max, which all compare items by a key.
Result Order(Name name, const Value& input, const Arguments& arguments) {
  const size_t first = name == "sort" ? 1 : 0;
  const bool keep_case = arguments.Get(first, "case_sensitive").Truthy();
  const bool descending = name == "max" || arguments.Get(first == 1 ? 0 : 2, "reverse").Truthy();
  Value path = arguments.Get(first + 1, "attribute");
  if (name == "dictsort") {
    path = Value::Integer(arguments.Get(1, "by") == Value::String("value") ? 1 : 0);
  }
  ASSIGN_OR_RETURN(const Value list,
                   name == "dictsort" ? CallMethod(input, "items", {}) : Iterate(input));
  std::list<std::pair<Value, size_t>> keys;  // Its sort is stable, and safe if a comparison fails.
  for (const Value& item : list.items()) {
    ASSIGN_OR_RETURN(Value key, Follow(item, path));
    if (key.is_string() && !keep_case) key = *CallMethod(key, "lower", {});
    if (name == "unique") key = *Calculate("~", Value::Bool(key.is_string()), key);
    keys.emplace_back(std::move(key), keys.size());
  }
  absl::Status status;
  keys.sort([&](const auto& a, const auto& b) {
    const auto less = descending ? Less(b.first, a.first) : Less(a.first, b.first);
    status.Update(less.status());
    return less.value_or(false);
  });
  RETURN_IF_ERROR(status);
  if (name == "min" || name == "max") {
    return keys.empty() ? Value() : list.items()[keys.front().second];
  }
  if (name == "unique") {
    keys.unique([](const auto& a, const auto& b) { return a.first == b.first; });
    keys.sort([](const auto& a, const auto& b) { return a.second < b.second; });
  }
  Items items;
  for (const auto& key : keys) items.push_back(list.items()[key.second]);
  return Value::List(std::move(items));
}

constexpr std::pair<Name, Result (*)(Name, const Value&, const Arguments&)> kFilters[] = {
    {"abs", Absolute},
    {"capitalize", StringMethod},
    {"count", Length},
    {"d", Default},
    {"default", Default},
    {"dictsort", Order},
    {"first", Rearrange},
    {"float", ToNumber},
    {"format", StringMethod},
    {"indent", Indent},
    {"int", ToNumber},
    {"items", Pairs},
    {"join", Join},
    {"last", Rearrange},
    {"length", Length},
    {"list", Rearrange},
    {"lower", StringMethod},
    {"map", Map},
    {"max", Order},
    {"min", Order},
    {"reject", Select},
    {"rejectattr", Select},
    {"replace", StringMethod},
    {"reverse", Rearrange},
    {"safe", StringMethod},
    {"select", Select},
    {"selectattr", Select},
    {"sort", Order},
    {"string", StringMethod},
    {"sum", Sum},
    {"title", Title},
    {"tojson", Json},
    {"trim", StringMethod},
    {"unique", Order},
    {"upper", StringMethod},
};

constexpr std::pair<Name, Kind> kKindTests[] = {
    {"undefined", Kind::kUndefined}, {"none", Kind::kNone},   {"boolean", Kind::kBool},
    {"integer", Kind::kInteger},     {"float", Kind::kFloat}, {"string", Kind::kString},
    {"mapping", Kind::kDict}};

constexpr std::pair<Name, Name> kComparisonTests[] = {
    {"eq", "=="}, {"equalto", "=="}, {"ne", "!="},         {"lt", "<"},  {"lessthan", "<"},
    {"le", "<="}, {"gt", ">"},       {"greaterthan", ">"}, {"ge", ">="}, {"in", "in"}};

Result Range(const Items& bounds) {
  constexpr size_t kMaxRange = 100'000;  // As in Jinja's sandbox.
  if (bounds.empty() || bounds.size() > 3 ||
      !std::all_of(bounds.begin(), bounds.end(), std::mem_fn(&Value::is_integral))) {
    return InvalidArgument("range takes one to three integers");
  }
  const int64_t end = bounds[bounds.size() == 1 ? 0 : 1].integer();
  const int64_t step = bounds.size() == 3 ? bounds[2].integer() : 1;
  if (step == 0) return InvalidArgument("a range's step cannot be zero");
  Items items;
  for (__int128_t i = bounds.size() == 1 ? 0 : bounds[0].integer(); step > 0 ? i < end : i > end;
       i += step) {
    if (items.size() == kMaxRange) return InvalidArgument("a range passed %d items", kMaxRange);
    items.push_back(Value::Integer(static_cast<int64_t>(i)));
  }
  return Value::List(std::move(items));
}

}  // namespace

Result ApplyFilter(Name name, const Value& input, const Arguments& arguments) {
  for (const auto& [known, filter] : kFilters) {
    if (known == name) return filter(name, input, arguments);
  }
  return InvalidArgument("the filter \"%s\" is not supported", name);
}

absl::StatusOr<bool> ApplyTest(Name name, const Value& input, const Arguments& arguments) {
  const Value& other = arguments.Get(0);
  if (name == "defined") return !input.is(Kind::kUndefined);
  for (const auto& [known, kind] : kKindTests) {
    if (known == name) return input.is(kind);
  }
  for (const auto& [known, operation] : kComparisonTests) {
    if (known == name || operation == name) return Compare(operation, input, other);
  }
  if (name == "true" || name == "false") {
    return input.is(Kind::kBool) && input.Truthy() == (name == "true");
  }
  if (name == "number") return input.is_number();
  if (name == "sameas") return input.is(other.kind()) && input == other;
  if (name == "callable") return input.kind() >= Kind::kLoop || input.is(Kind::kUndefined);
  if (name == "iterable" || name == "sequence") {
    return input.is_string() || input.is_list() || input.is(Kind::kDict) ||
           input.is(Kind::kUndefined);
  }
  if (name == "odd" || name == "even" || name == "divisibleby") {
    ASSIGN_OR_RETURN(const Value remainder,
                     Calculate("%", input, name == "divisibleby" ? other : Value::Integer(2)));
    return remainder == Value::Integer(name == "odd" ? 1 : 0);
  }
  return InvalidArgument("the test \"%s\" is not supported", name);
}

bool IsFunction(Name name) {
  return name == "range" || name == "dict" || name == "namespace" || name == "raise_exception" ||
         name == "strftime_now";
}

Result CallFunction(Name name, const Arguments& arguments, absl::Time today) {
  if (name == "range") return Range(arguments.positional);
  if (name == "raise_exception") {
    return InvalidArgument("%s", ToString(arguments.Get(0, "message")).str());
  }
  if (name == "strftime_now") {
    const Value format = ToString(arguments.Get(0, "format"));
    return Value::String(absl::FormatTime(format.str(), today, absl::UTCTimeZone()),
                         format.text().Touches(0, format.str().size()));
  }
  if (name != "dict" && name != "namespace") {
    return InvalidArgument("the function \"%s\" is not defined", name);
  }
  Fields fields;
  if (arguments.Get(0).is(Kind::kDict)) {
    fields = arguments.Get(0).fields();
  } else if (!arguments.positional.empty()) {
    ASSIGN_OR_RETURN(const Value pairs, Iterate(arguments.Get(0)));
    for (const Value& pair : pairs.items()) {
      if (!pair.is_list() || pair.items().size() != 2)
        return InvalidArgument("%s needs pairs", name);
      Assign(fields, pair.items()[0], pair.items()[1]);
    }
  }
  for (const auto& [key, value] : arguments.named) Assign(fields, key, value);
  return Value::Dict(std::move(fields), name == "dict" ? Kind::kDict : Kind::kNamespace);
}

}  // namespace parley::jinja
