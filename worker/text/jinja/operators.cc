#include "worker/text/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "common/status.h"
#include "common/unicode.h"
#include "worker/text/jinja/methods.h"
#include "worker/text/jinja/print.h"

namespace parley::jinja {
namespace {

absl::Status Unsupported(std::string_view operation, const Value& left, const Value& right) {
  return InvalidArgument("\"%s\" is not supported between %s and %s", operation, left.type_name(),
                         right.type_name());
}

Result CalculateIntegers(std::string_view operation, int64_t a, int64_t b) {
  __int128_t result = a;
  if (operation == "+") {
    result += b;
  } else if (operation == "-") {
    result -= b;
  } else if (operation == "*") {
    result *= b;
  } else if (operation == "**") {
    const int64_t times = b < 128 ? b : 128 + b % 2;  // Enough to overflow, or to fix the sign.
    result = 1;
    for (int64_t i = 0; i < times && result == static_cast<int64_t>(result); ++i) result *= a;
  } else {
    const __int128_t floor = result / b - (result % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
    result = operation == "//" ? floor : result - floor * b;
  }
  if (result != static_cast<int64_t>(result)) return InvalidArgument("an integer passed 64 bits");
  return Value::Integer(static_cast<int64_t>(result));
}

Result CalculateNumbers(std::string_view operation, const Value& left, const Value& right) {
  const double a = left.number(), b = right.number();
  if (b == 0 && (operation[0] == '/' || operation == "%")) {
    return InvalidArgument("division by zero");
  }
  if (left.is_integral() && right.is_integral() && operation != "/" &&
      (operation != "**" || b >= 0)) {
    return CalculateIntegers(operation, left.integer(), right.integer());
  }
  if (operation == "+") return Value::Float(a + b);
  if (operation == "-") return Value::Float(a - b);
  if (operation == "*") return Value::Float(a * b);
  if (operation == "/") return Value::Float(a / b);
  if (operation == "**") return Value::Float(std::pow(a, b));
  return Value::Float(operation == "//" ? std::floor(a / b) : a - std::floor(a / b) * b);
}

Result Repeat(const Value& part, int64_t times) {
  times = part.Truthy() ? std::clamp<int64_t>(times, 0, kMaxBytes + 1) : 0;
  RETURN_IF_ERROR(CheckSize(part.weight() * times));
  MarkedText text;
  Items items;
  for (int64_t i = 0; i < times; ++i) {
    if (part.is_string()) {
      text.Append(part.text());
    } else {
      items.insert(items.end(), part.items().begin(), part.items().end());
    }
  }
  if (part.is_string()) return Value::String(std::move(text));
  return Value::List(std::move(items), part.kind());
}

Result GetLoopAttribute(const Loop& loop, std::string_view name) {
  const int64_t index = loop.index, length = loop.items->size();
  if (name == "index0") return Value::Integer(index);
  if (name == "index") return Value::Integer(index + 1);
  if (name == "first") return Value::Bool(index == 0);
  if (name == "last") return Value::Bool(index + 1 == length);
  if (name == "length") return Value::Integer(length);
  if (name == "revindex") return Value::Integer(length - index);
  if (name == "revindex0") return Value::Integer(length - index - 1);
  if (name == "depth" || name == "depth0") return Value::Integer(name == "depth" ? 1 : 0);
  if (name == "previtem" && index > 0) return (*loop.items)[index - 1];
  if (name == "nextitem" && index + 1 < length) return (*loop.items)[index + 1];
  return Value();
}

// The byte offset of each character, and then of the end.
std::vector<uint32_t> CharacterOffsets(std::string_view text) {
  std::vector<uint32_t> offsets;
  for (size_t i = 0; i < text.size(); i = NextCharacter(text, i)) offsets.push_back(i);
  offsets.push_back(text.size());
  return offsets;
}

}  // namespace

Result Calculate(std::string_view operation, const Value& left, const Value& right) {
  if (operation == "~" || (operation == "+" && left.is_string() && right.is_string())) {
    MarkedText text;
    Print(left, text);
    Print(right, text);
    return Value::String(std::move(text));
  }
  if (left.is_number() && right.is_number()) return CalculateNumbers(operation, left, right);
  if (operation == "+" && left.is_list() && right.is(left.kind())) {
    Items items = left.items();
    items.insert(items.end(), right.items().begin(), right.items().end());
    return Value::List(std::move(items), left.kind());
  }
  if (operation == "%" && left.is_string()) {
    return FormatWithPercent(left.text(), right.is(Kind::kTuple) ? right.items() : Items{right});
  }
  const auto& [part, times] = left.is_integral() ? std::tie(right, left) : std::tie(left, right);
  if (operation == "*" && times.is_integral() && (part.is_string() || part.is_list())) {
    return Repeat(part, times.integer());
  }
  return Unsupported(operation, left, right);
}

absl::StatusOr<bool> Less(const Value& left, const Value& right) {
  if (left.is_integral() && right.is_integral()) return left.integer() < right.integer();
  if (left.is_number() && right.is_number()) return left.number() < right.number();
  if (left.is_string() && right.is_string()) return left.str() < right.str();
  if (!left.is_list() || !right.is(left.kind())) return Unsupported("<", left, right);
  const auto [a, b] = std::mismatch(left.items().begin(), left.items().end(), right.items().begin(),
                                    right.items().end());
  if (a == left.items().end() || b == right.items().end()) return b != right.items().end();
  return Less(*a, *b);
}

absl::StatusOr<bool> Compare(std::string_view operation, const Value& left, const Value& right) {
  if (operation == "==" || operation == "!=") return (left == right) == (operation == "==");
  if (operation[0] == '<' || operation[0] == '>') {
    ASSIGN_OR_RETURN(const bool less, operation[0] == '<' ? Less(left, right) : Less(right, left));
    return less || (operation.size() == 2 && left == right);
  }
  bool found = false;
  if (right.is_string() && left.is_string()) {
    found = right.str().find(left.str()) != std::string::npos;
  } else if (right.is_list()) {
    found = std::find(right.items().begin(), right.items().end(), left) != right.items().end();
  } else if (right.is(Kind::kDict)) {
    found = right.Find(left) != nullptr;
  } else if (!right.is(Kind::kUndefined)) {
    return Unsupported(operation, left, right);
  }
  return found == (operation == "in");
}

Result GetAttribute(const Value& object, const Value& name) {
  if (HasMethod(object, name.str())) return Value::Builtin();  // It hides an item of that name.
  return GetItem(object, name);
}

Result GetItem(const Value& object, const Value& key) {
  if (object.is(Kind::kUndefined)) {
    return InvalidArgument("cannot take \"%s\" from an undefined value", ToString(key).str());
  }
  if (object.is(Kind::kDict) || object.is(Kind::kNamespace)) {
    if (const Value* found = object.Find(key)) return *found;
  }
  if (key.is_string()) {
    if (object.is(Kind::kLoop)) return GetLoopAttribute(object.loop(), key.str());
    return HasMethod(object, key.str()) ? Value::Builtin() : Value();
  }
  if (!key.is_integral() || !(object.is_list() || object.is_string())) return Value();
  const auto offsets = CharacterOffsets(object.is_string() ? object.str() : std::string_view());
  const int64_t length = object.is_list() ? object.items().size() : offsets.size() - 1;
  const int64_t index = key.integer() + (key.integer() < 0 ? length : 0);
  if (index < 0 || index >= length) return Value();
  if (object.is_list()) return object.items()[index];
  return Value::String(object.text().Slice(offsets[index], offsets[index + 1]));
}

Result GetSlice(const Value& object, const Value& start, const Value& stop, const Value& step) {
  if (!object.is_list() && !object.is_string()) {
    return InvalidArgument("cannot slice this %s", object.type_name());
  }
  for (const Value* bound : {&start, &stop, &step}) {
    if (!bound->is_integral() && !bound->is(Kind::kNone)) {
      return InvalidArgument("cannot slice by this %s", bound->type_name());
    }
  }
  const auto offsets = CharacterOffsets(object.is_string() ? object.str() : std::string_view());
  const int64_t length = object.is_list() ? object.items().size() : offsets.size() - 1;
  const int64_t stride = step.is_nothing() ? 1 : std::clamp(step.integer(), ~length, length + 1);
  if (stride == 0) return InvalidArgument("a slice's step cannot be zero");
  const int64_t lowest = stride > 0 ? 0 : -1, highest = lowest + length;
  const auto resolve = [&](const Value& bound, int64_t absent) {
    if (bound.is_nothing()) return absent;
    return std::clamp(bound.integer() + (bound.integer() < 0 ? length : 0), lowest, highest);
  };
  const int64_t end = resolve(stop, stride > 0 ? highest : lowest);
  MarkedText text;
  Items items;
  for (int64_t i = resolve(start, stride > 0 ? lowest : highest); stride > 0 ? i < end : i > end;
       i += stride) {
    if (object.is_list()) {
      items.push_back(object.items()[i]);
    } else {
      text.Append(object.text(), offsets[i], offsets[i + 1]);
    }
  }
  if (object.is_string()) return Value::String(std::move(text));
  return Value::List(std::move(items), object.kind());
}

Result Iterate(const Value& value) {
  if (value.is_list()) return value;
  Items items;
  if (value.is(Kind::kDict)) {
    for (const auto& field : value.fields()) items.push_back(field.first);
  } else if (value.is_string()) {
    RETURN_IF_ERROR(CheckSize(value.weight() * sizeof(Value)));
    for (size_t i = 0; i < value.str().size(); i = NextCharacter(value.str(), i)) {
      items.push_back(Value::String(value.text().Slice(i, NextCharacter(value.str(), i))));
    }
  } else if (!value.is(Kind::kUndefined)) {
    return InvalidArgument("cannot loop over this %s", value.type_name());
  }
  return Value::List(std::move(items));
}

Result Indentation(const Value& width) {
  if (width.is_string()) return width;
  if (!width.is_integral()) return InvalidArgument("cannot indent by this %s", width.type_name());
  return Repeat(Value::String(" "), width.integer());
}

}  // namespace parley::jinja
