#include "gateway/openai/fields.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_join.h"
#include "common/status.h"
#include "common/unicode.h"
#include "gateway/openai/body_size.h"

namespace parley::openai {
namespace {

std::string Shown(std::string_view text) { return Shortened(text, 80); }

std::string Alternatives(Fields::Names names) {
  return absl::StrJoin(std::vector<std::string>(names.begin(), names.end()), " or ");
}

}  // namespace

Fields::Fields(JsonView object, std::string path, absl::Status* status)
    : object_(object), path_(std::move(path)), status_(status) {}

absl::Status Fields::ReadBody(std::string_view body, Reader read) {
  body = WithoutByteOrderMark(body);  // From `curl -d @FILE`.
  if (body.size() > RequestSize::kSafeBytes) RETURN_IF_ERROR(MeasureJson(body).Check());
  const absl::StatusOr<JsonDocument> document = JsonDocument::Parse(body);
  if (!document.ok()) return InvalidArgument("the body is %s", document.status().message());
  if (!document->root().is_object()) return InvalidArgument("the body must be a JSON object");
  absl::Status status;
  Read(document->root(), "", &status, read);
  return status;
}

void Fields::Read(JsonView object, std::string path, absl::Status* status, Reader read) {
  if (!object.is_object()) {
    return status->Update(
        InvalidArgument("%s is %s; it must be an object", path, Shown(object.Minified())));
  }
  Fields fields(object, std::move(path), status);
  read(fields);
  std::vector<std::string_view> seen;
  for (const auto& [key, value] : object.fields()) {
    if (!status->ok()) return;
    if (std::ranges::find(fields.taken_, key) == fields.taken_.end()) {
      if (!value.is_null()) fields.Refuse(key, "is not supported; leave it out");
    } else if (std::ranges::find(seen, key) != seen.end()) {
      fields.Refuse(key, "is given twice");
    } else {
      seen.push_back(key);
    }
  }
}

std::string Fields::PathOf(std::string_view key) const {
  return (path_.empty() ? "" : path_ + ".") + Shown(key);
}

void Fields::Refuse(std::string_view key, std::string_view complaint) {
  status_->Update(InvalidArgument("%s %s", PathOf(key), complaint));
}

void Fields::Expected(std::string_view key, std::string_view what) {
  if (!status_->ok()) return;
  Refuse(key, absl::StrFormat("is %s; it must be %s", Shown(object_[key].Minified()), what));
}

JsonView Fields::Take(std::string_view key) {
  taken_.push_back(key);
  return object_[key];
}

void Fields::Require(std::string_view key) {
  if (object_[key].is_null()) Refuse(key, "is missing");
}

void Fields::Ignore(Names keys) { taken_.insert(taken_.end(), keys); }

void Fields::Neutral(std::string_view key, Names values) {
  const JsonView value = Take(key);
  if (value.is_null() || std::ranges::find(values, value.Minified()) != values.end()) return;
  Refuse(key, "is not supported, except as " + Alternatives(values));
}

std::optional<bool> Fields::Bool(std::string_view key) {
  const JsonView value = Take(key);
  if (!value.is_null() && !value.boolean()) Expected(key, "true or false");
  return value.boolean();
}

std::optional<float> Fields::Number(std::string_view key) {
  const JsonView value = Take(key);
  const std::optional<double> number = value.number();
  if (number && std::abs(*number) <= std::numeric_limits<float>::max()) return *number;
  if (!value.is_null()) Expected(key, "a number that fits in 32 bits");
  return std::nullopt;
}

std::optional<int32_t> Fields::Int(std::string_view key, int32_t min, int32_t max) {
  const JsonView value = Take(key);
  // Some languages write every number with a point.
  const std::optional<double> number = value.number();
  if (number && *number >= min && *number <= max && *number == static_cast<int32_t>(*number)) {
    return static_cast<int32_t>(*number);
  }
  if (!value.is_null()) Expected(key, absl::StrFormat("a whole number from %d to %d", min, max));
  return std::nullopt;
}

std::optional<std::string> Fields::String(std::string_view key) {
  const JsonView value = Take(key);
  if (const auto text = value.string()) return std::string(*text);
  if (!value.is_null()) Expected(key, "a string");
  return std::nullopt;
}

std::string Fields::RequiredString(std::string_view key) {
  Require(key);
  return String(key).value_or("");
}

std::string Fields::OneOf(std::string_view key, Names allowed) {
  const std::optional<std::string> value = String(key);
  if (!value || std::ranges::find(allowed, *value) != allowed.end()) return value.value_or("");
  Expected(key, Alternatives(allowed));
  return "";
}

std::vector<std::string> Fields::Strings(std::string_view key) {
  const JsonView value = Take(key);
  if (value.is_null()) return {};
  std::vector<std::string> strings;
  for (const JsonView& item : value.is_array() ? value.items() : std::vector{value}) {
    if (!item.string()) {
      Expected(key, "a string or a list of strings");
      return {};
    }
    strings.emplace_back(*item.string());
  }
  return strings;
}

std::optional<std::string> Fields::ObjectText(std::string_view key) {
  const JsonView value = Take(key);
  if (value.is_object()) return value.Minified();
  if (!value.is_null()) Expected(key, "an object");
  return std::nullopt;
}

void Fields::Object(std::string_view key, Reader read) {
  if (const JsonView value = Take(key); !value.is_null()) Read(value, PathOf(key), status_, read);
}

void Fields::EachObject(std::string_view key, Reader read) {
  const JsonView value = Take(key);
  if (!value.is_null() && !value.is_array()) return Expected(key, "a list");
  const std::vector<JsonView> items = value.items();
  for (size_t i = 0; i < items.size() && status_->ok(); ++i) {
    Read(items[i], absl::StrFormat("%s[%d]", PathOf(key), i), status_, read);
  }
}

}  // namespace parley::openai
