#pragma once

#include <cmath>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "common/json.h"
#include "worker/text/grammar/regex_rules.h"

namespace parley::grammar {

// Sets of JSON's types.
using Types = unsigned;
inline constexpr Types kNull = 1, kBoolean = 2, kInteger = 4, kFraction = 8, kString = 16,
                       kArray = 32, kObject = 64;
inline constexpr Types kNumber = kInteger | kFraction;
inline constexpr Types kAnyType = 127;

Types TypeOf(JsonView value);
// Exact for every 64-bit integer.
std::optional<long double> NumberOf(JsonView value);

// One end of a range of numbers.
struct Bound {
  long double value = 0;
  bool exclusive = false;
};

struct NumberRange {
  void Narrow(const NumberRange& other);
  bool Holds(long double number) const;

  Bound min = {-HUGE_VALL};
  Bound max = {HUGE_VALL};
};

// What one JSON schema asks of a value.
struct Schema {
  struct Choice {
    bool exclusive = false;  // oneOf, as opposed to anyOf.
    std::vector<const Schema*> branches;
  };
  struct StringPattern {
    std::string keyword;  // "pattern" or "format"
    std::string regex;
  };
  using Named = std::vector<std::pair<std::string, const Schema*>>;

  std::string path;  // Such as "#/properties/name".
  // Whether it asks for more than `all_of`.
  bool constrains = false;
  Types types = kAnyType;
  Types described = 0;  // Those that it has keywords for.
  std::optional<std::vector<JsonView>> values;
  std::vector<const Schema*> all_of;  // With the target of $ref.
  std::vector<Choice> choices;

  NumberRange range;
  int64_t multiple_of = 0;

  Count length;
  std::vector<StringPattern> patterns;

  Count item_count;
  std::vector<const Schema*> first_items;
  const Schema* other_items = nullptr;

  Count property_count;
  std::optional<Named> properties;
  Named pattern_properties;
  const Schema* other_properties = nullptr;
  const Schema* property_names = nullptr;
  std::vector<std::string> required;
};

// A JSON schema of draft 4 to 2020-12, with all that its root refers to.
class SchemaDocument {
 public:
  // A keyword that cannot be enforced is INVALID_ARGUMENT, with its name and place.
  static absl::StatusOr<SchemaDocument> Parse(std::string_view text);

  const Schema& root() const { return *schemas_.at("#"); }

 private:
  JsonDocument json_;
  std::map<std::string, std::unique_ptr<Schema>> schemas_;  // By path.
};

// The error for a keyword of `schema`.
absl::Status Unenforceable(const Schema& schema, std::string_view keyword,
                           std::string_view reason = {});

}  // namespace parley::grammar
