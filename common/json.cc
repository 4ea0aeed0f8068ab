#include "common/json.h"

#include <simdjson.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>

#include "common/status.h"
#include "common/text_file.h"

namespace parley {

namespace dom = simdjson::dom;

namespace {

// simdjson does not say where a mistake is, and people edit these files by hand.
std::string PlaceOfMistake(std::string_view text) {
  try {
    [[maybe_unused]] const nlohmann::json parsed = nlohmann::json::parse(text);
  } catch (const nlohmann::json::parse_error& error) {
    const std::string_view before = text.substr(0, error.byte - 1);
    return absl::StrFormat(" (line %d, column %d)", 1 + std::ranges::count(before, '\n'),
                           before.size() - before.rfind('\n'));
  } catch (const nlohmann::json::out_of_range&) {
    return " (a number is too large)";
  }
  return "";
}

}  // namespace

JsonView::JsonView(const dom::element& element) : present_(true) {
  static_assert(sizeof element == sizeof element_);
  std::memcpy(element_, &element, sizeof element_);
}

template <typename T>
std::optional<T> JsonView::As() const {
  T value{};
  if (!present_ || std::bit_cast<dom::element>(element_).get(value) != simdjson::SUCCESS) return {};
  return value;
}

JsonView JsonView::operator[](std::string_view key) const {
  const auto object = As<dom::object>();
  dom::element value;
  return object && object->at_key(key).get(value) == simdjson::SUCCESS ? JsonView(value)
                                                                       : JsonView();
}

bool JsonView::is_null() const {
  return !present_ || std::bit_cast<dom::element>(element_).is_null();
}
bool JsonView::is_array() const { return As<dom::array>().has_value(); }
bool JsonView::is_object() const { return As<dom::object>().has_value(); }
std::optional<bool> JsonView::boolean() const { return As<bool>(); }
std::optional<int64_t> JsonView::integer() const { return As<int64_t>(); }
std::optional<uint64_t> JsonView::natural() const { return As<uint64_t>(); }
std::optional<double> JsonView::number() const { return As<double>(); }
std::optional<std::string_view> JsonView::string() const { return As<std::string_view>(); }

std::vector<JsonView> JsonView::items() const {
  std::vector<JsonView> items;
  if (const auto array = As<dom::array>()) {
    items.reserve(array->size());
    for (const dom::element item : *array) items.push_back(JsonView(item));
  }
  return items;
}

std::vector<std::pair<std::string_view, JsonView>> JsonView::fields() const {
  std::vector<std::pair<std::string_view, JsonView>> fields;
  if (const auto object = As<dom::object>()) {
    fields.reserve(object->size());
    for (const auto field : *object) fields.emplace_back(field.key, JsonView(field.value));
  }
  return fields;
}

std::string JsonView::Minified() const {
  return present_ ? simdjson::minify(std::bit_cast<dom::element>(element_)) : "null";
}

std::string JsonString(std::string_view text) {
  std::string json = "\"";
  for (const char byte : text) {
    if (byte == '"' || byte == '\\') json += '\\';
    json +=
        static_cast<uint8_t>(byte) < 0x20 ? absl::StrFormat("\\u%04x", byte) : std::string{byte};
  }
  return json + '"';
}

absl::StatusOr<JsonDocument> JsonDocument::Parse(std::string_view text) {
  auto parser = std::make_shared<dom::parser>();
  dom::element root;
  simdjson::error_code error = parser->allocate(text.size(), kMaxDepth);
  if (error == simdjson::SUCCESS) error = parser->parse(text.data(), text.size()).get(root);
  if (error != simdjson::SUCCESS) {
    return InvalidArgument("not valid JSON: %s", simdjson::error_message(error));
  }
  JsonDocument document;
  document.parser_ = std::move(parser);
  document.root_ = JsonView(root);
  return document;
}

absl::StatusOr<JsonDocument> JsonDocument::Read(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path));
  absl::StatusOr<JsonDocument> document = Parse(text);
  if (!document.ok()) {
    return InvalidArgument("%s: %s%s", path.string(), document.status().message(),
                           PlaceOfMistake(text));
  }
  if (!document->root().is_object()) {
    return InvalidArgument("%s does not hold a JSON object", path.string());
  }
  return document;
}

}  // namespace parley
