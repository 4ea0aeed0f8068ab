#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "common/json.h"
#include "worker/text/marked_text.h"

namespace parley::jinja {

// The most that a text or a collection may hold.
inline constexpr size_t kMaxBytes = size_t{64} << 20;
absl::Status CheckSize(size_t bytes);

class Value;
struct Node;
struct Scope;
using Items = std::vector<Value>;
using Fields = std::vector<std::pair<Value, Value>>;

struct Loop {
  const Items* items;
  size_t index;
};
struct Macro {
  const Node* definition;
  const Scope* scope;
};

// A Python value, as Jinja's immutable sandbox has them. Cheap to copy. The default is undefined.
class Value {
 public:
  enum class Kind {
    kUndefined,
    kNone,
    kBool,
    kInteger,
    kFloat,
    kString,
    kList,
    kTuple,
    kDict,
    // These cannot be stored in a collection, so nothing forms a cycle or outlives its scope.
    kNamespace,
    kLoop,
    kMacro,
    kBuiltin,  // A function or method that is named but not called.
  };

  Value() = default;
  static Value None() { return {Kind::kNone, {}}; }
  static Value Builtin() { return {Kind::kBuiltin, {}}; }
  static Value Bool(bool value) { return {Kind::kBool, int64_t{value}}; }
  static Value Integer(int64_t value) { return {Kind::kInteger, value}; }
  static Value Float(double value) { return {Kind::kFloat, value}; }
  static Value String(MarkedText text);
  static Value String(std::string_view text, bool marked = false);
  static Value Of(Loop loop) { return {Kind::kLoop, loop}; }
  static Value Of(Macro macro) { return {Kind::kMacro, macro}; }
  // These refuse what would be too large or too deep. Keys must differ.
  static absl::StatusOr<Value> List(Items items, Kind kind = Kind::kList);
  static absl::StatusOr<Value> Dict(Fields fields, Kind kind = Kind::kDict);
  // Every string in it is marked.
  static absl::StatusOr<Value> FromJson(JsonView json);

  Kind kind() const { return kind_; }
  bool is(Kind kind) const { return kind_ == kind; }
  bool is_integral() const { return is(Kind::kBool) || is(Kind::kInteger); }
  bool is_number() const { return is_integral() || is(Kind::kFloat); }
  bool is_string() const { return is(Kind::kString); }
  bool is_list() const { return is(Kind::kList) || is(Kind::kTuple); }
  bool is_nothing() const { return is(Kind::kUndefined) || is(Kind::kNone); }
  std::string_view type_name() const;

  int64_t integer() const { return std::get<int64_t>(data_); }
  double number() const;
  const MarkedText& text() const;
  const std::string& str() const { return text().str(); }
  const Items& items() const;
  const Fields& fields() const;
  const Loop& loop() const { return std::get<Loop>(data_); }
  const Macro& macro() const { return std::get<Macro>(data_); }
  // A JSON integer past int64_t computes as a float, but prints as it was written.
  const uint64_t* wide_integer() const { return std::get_if<uint64_t>(&data_); }

  const Value* Find(const Value& key) const;  // In a dict or namespace.
  absl::Status SetAttribute(const Value& name, Value value) const;
  bool Truthy() const;
  bool operator==(const Value& other) const;

  // Roughly the bytes that it holds, with and without what is nested in it.
  size_t weight() const;
  size_t own_weight() const;

 private:
  struct Collection;
  using Data = std::variant<std::monostate, int64_t, uint64_t, double, Loop, Macro,
                            std::shared_ptr<const MarkedText>, std::shared_ptr<Collection>>;

  Value(Kind kind, Data data) : kind_(kind), data_(std::move(data)) {}
  static absl::StatusOr<Value> Seal(Kind kind, Items items, Fields fields);
  Collection& collection() const { return *std::get<std::shared_ptr<Collection>>(data_); }

  Kind kind_ = Kind::kUndefined;
  Data data_;
};

using Kind = Value::Kind;
using Result = absl::StatusOr<Value>;

// Replaces the key's value, or adds it.
void Assign(Fields& fields, const Value& key, Value value);

struct Arguments {
  // Parameter `index`, given by place or by name; undefined if it was not given.
  const Value& Get(size_t index, std::string_view name = {}) const;

  Items positional;
  Fields named;
};

}  // namespace parley::jinja
