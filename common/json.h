#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"

namespace simdjson::dom {
class element;
}

namespace parley {

// A read-only view of parsed JSON, which keeps simdjson's large header out of other files. Asking
// for what is not there gives null or nothing. Valid while its JsonDocument lives.
class JsonView {
 public:
  JsonView() = default;

  JsonView operator[](std::string_view key) const;
  bool is_null() const;
  bool is_array() const;
  bool is_object() const;
  std::optional<bool> boolean() const;
  std::optional<int64_t> integer() const;
  std::optional<uint64_t> natural() const;
  std::optional<double> number() const;
  std::optional<std::string_view> string() const;
  std::vector<JsonView> items() const;
  std::vector<std::pair<std::string_view, JsonView>> fields() const;  // In the file's order.
  std::string Minified() const;

 private:
  friend class JsonDocument;
  explicit JsonView(const simdjson::dom::element& element);
  template <typename T>
  std::optional<T> As() const;

  bool present_ = false;
  alignas(void*) char element_[2 * sizeof(void*)] = {};
};

// UTF-8 text as a JSON string, with its quotes.
std::string JsonString(std::string_view text);

class JsonDocument {
 public:
  static constexpr int kMaxDepth = 64;

  static absl::StatusOr<JsonDocument> Parse(std::string_view text);
  // The file must hold an object.
  static absl::StatusOr<JsonDocument> Read(const std::filesystem::path& path);

  JsonView root() const { return root_; }

 private:
  std::shared_ptr<void> parser_;
  JsonView root_;
};

}  // namespace parley
