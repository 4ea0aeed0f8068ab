#include "worker/text/grammar/conjunction.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "common/status.h"
#include "common/unicode.h"
#include "worker/text/grammar/regex_search.h"

namespace parley::grammar {
namespace {

constexpr int kMaxValidationDepth = 200;
// How far into nested objects it looks for a property that tells two branches apart.
constexpr int kMaxExclusionDepth = 3;

bool Holds(Count count, size_t size) { return size >= count.min && size <= count.max; }

bool AreEqual(JsonView a, JsonView b) {
  return NumberOf(a) ? NumberOf(a) == NumberOf(b) : a.Minified() == b.Minified();
}

absl::StatusOr<bool> FitsScalar(JsonView value, const Schema& schema, Rules& rules) {
  if (const std::optional<long double> number = NumberOf(value)) {
    return schema.range.Holds(*number) &&
           (schema.multiple_of == 0 || std::fmod(*number, schema.multiple_of) == 0);
  }
  const std::optional<std::string_view> text = value.string();
  if (!text) return true;
  for (const Schema::StringPattern& pattern : schema.patterns) {
    ASSIGN_OR_RETURN(const bool found, Finds(pattern.regex, *text, rules));
    if (!found) return false;
  }
  return Holds(schema.length, CountCharacters(*text));
}

// Checks the values that a schema lists against the rest of it.
class Validator {
 public:
  explicit Validator(Rules& rules) : rules_(rules) {}

  absl::StatusOr<bool> Fits(JsonView value, const Conjunction& schemas, int depth) {
    if (depth > kMaxValidationDepth) return InvalidArgument("a choice refers to itself");
    RETURN_IF_ERROR(rules_.Spend(1 + std::ssize(schemas.parts())));
    if ((schemas.types() & TypeOf(value)) == 0) return false;
    for (const Schema* part : schemas.parts()) {
      ASSIGN_OR_RETURN(const bool fits, FitsPart(value, *part, depth));
      if (!fits) return false;
    }
    if (value.is_array()) return FitsItems(value.items(), schemas, depth);
    return value.is_object() ? FitsProperties(value, schemas, depth) : true;
  }

 private:
  absl::StatusOr<bool> FitsPart(JsonView value, const Schema& schema, int depth) {
    const auto is_it = [&](JsonView listed) {
      const auto text = listed.string();
      return text ? text == value.string() : AreEqual(value, listed);
    };
    if (schema.values) {
      RETURN_IF_ERROR(rules_.Spend(std::ssize(*schema.values) / 256));
      if (std::ranges::none_of(*schema.values, is_it)) return false;
    }
    for (const Schema::Choice& choice : schema.choices) {
      int fitting = 0;
      for (const Schema* branch : choice.branches) {
        ASSIGN_OR_RETURN(const bool fits, Fits(value, Conjunction(branch), depth + 1));
        fitting += fits;
      }
      if (fitting == 0 || (choice.exclusive && fitting > 1)) return false;
    }
    if (schema.property_names != nullptr && value.is_object()) {
      return Unenforceable(schema, "propertyNames", "it goes with \"const\" or \"enum\"");
    }
    return FitsScalar(value, schema, rules_);
  }

  absl::StatusOr<bool> FitsItems(const std::vector<JsonView>& items, const Conjunction& schemas,
                                 int depth) {
    for (size_t i = 0; i < items.size(); ++i) {
      ASSIGN_OR_RETURN(const bool fits, Fits(items[i], schemas.Item(i), depth + 1));
      if (!fits) return false;
    }
    return Holds(schemas.CountOf(&Schema::item_count), items.size());
  }

  absl::StatusOr<bool> FitsProperties(JsonView object, const Conjunction& schemas, int depth) {
    const auto fields = object.fields();
    absl::flat_hash_set<std::string_view> names;
    for (const auto& [name, value] : fields) {
      ASSIGN_OR_RETURN(const Conjunction property, schemas.Property(name, rules_));
      ASSIGN_OR_RETURN(const bool fits, Fits(value, property, depth + 1));
      if (!fits) return false;
      names.insert(name);
    }
    for (const Schema* part : schemas.parts()) {
      for (const std::string& name : part->required) {
        if (!names.contains(name)) return false;
      }
    }
    return Holds(schemas.CountOf(&Schema::property_count), names.size());
  }

  Rules& rules_;
};

absl::StatusOr<bool> ExcludesWithin(const Conjunction& schemas, const Conjunction& rival,
                                    Rules& rules, int depth) {
  RETURN_IF_ERROR(rules.Spend(1));
  if (const std::vector<JsonView>* values = schemas.values()) {
    for (const JsonView value : *values) {
      ASSIGN_OR_RETURN(const bool valid, Validates(value, rival, rules));
      if (valid) return false;
    }
    return true;
  }
  // An open choice may yet add types and properties to what is written.
  const bool settled = schemas.OpenChoice().choice == nullptr;
  const Types shared = (settled ? schemas.WrittenTypes() : schemas.types()) & rival.types();
  if (shared != kObject || depth == 0) return shared == 0;

  const std::vector<std::string> names = schemas.PropertyNames();
  RETURN_IF_ERROR(rules.Spend(std::ssize(names)));
  if (settled && !schemas.WritesOtherProperties()) {
    for (const std::string& name : rival.PropertyNames()) {
      if (rival.Requires(name) && std::ranges::count(names, name) == 0) return true;
    }
  }
  for (const std::string& name : names) {
    if (!schemas.Requires(name) && !rival.Requires(name)) continue;
    ASSIGN_OR_RETURN(const Conjunction own, schemas.Property(name, rules));
    ASSIGN_OR_RETURN(const Conjunction other, rival.Property(name, rules));
    if (!settled && own.values() == nullptr) continue;
    ASSIGN_OR_RETURN(const bool excludes, ExcludesWithin(own, other, rules, depth - 1));
    if (excludes) return true;
  }
  return false;
}

}  // namespace

void Conjunction::Add(const Schema* schema) {
  absl::flat_hash_set<const Schema*> seen(parts_.begin(), parts_.end());
  for (std::vector<const Schema*> unseen = {schema}; !unseen.empty();) {
    const Schema* next = unseen.back();
    unseen.pop_back();
    if (next == nullptr || !seen.insert(next).second) continue;
    parts_.push_back(next);
    unseen.insert(unseen.end(), next->all_of.rbegin(), next->all_of.rend());
  }
}

Conjunction Conjunction::With(const Pick& pick) const {
  Conjunction narrower = *this;
  narrower.picks_.push_back(pick);
  narrower.Add(pick.branch);
  return narrower;
}

std::vector<const void*> Conjunction::Key() const {
  std::vector<const void*> key;
  for (const Schema* part : parts_) {
    if (part->constrains) key.push_back(part);
  }
  for (const Pick& pick : picks_) key.insert(key.end(), {pick.choice, pick.branch});
  return key;
}

Conjunction::Pick Conjunction::OpenChoice() const {
  for (const Schema* part : parts_) {
    for (const Schema::Choice& choice : part->choices) {
      if (std::ranges::count(picks_, &choice, &Pick::choice) == 0) return {part, &choice};
    }
  }
  return {};
}

Types Conjunction::types() const {
  Types types = kAnyType;
  for (const Schema* part : parts_) types &= part->types;
  return types;
}

Types Conjunction::WrittenTypes() const {
  Types described = 0;
  for (const Schema* part : parts_) described |= part->described;
  return types() == kAnyType && described != 0 ? described : types();
}

const std::vector<JsonView>* Conjunction::values() const {
  for (const Schema* part : parts_) {
    if (part->values) return &*part->values;
  }
  return nullptr;
}

Count Conjunction::CountOf(Count Schema::* count) const {
  Count all;
  for (const Schema* part : parts_) {
    all = {std::max(all.min, (part->*count).min), std::min(all.max, (part->*count).max)};
  }
  return all;
}

Conjunction Conjunction::Item(size_t index) const {
  Conjunction item;
  for (const Schema* part : parts_) {
    item.Add(index < part->first_items.size() ? part->first_items[index] : part->other_items);
  }
  return item;
}

absl::StatusOr<Conjunction> Conjunction::Property(std::string_view name, Rules& rules) const {
  RETURN_IF_ERROR(rules.Spend(std::ssize(parts_)));
  Conjunction property;
  for (const Schema* part : parts_) {
    std::vector<const Schema*> matching;
    if (part->properties) {
      for (const auto& [listed, schema] : *part->properties) {
        if (listed == name) matching.push_back(schema);
      }
    }
    for (const auto& [regex, schema] : part->pattern_properties) {
      ASSIGN_OR_RETURN(const bool found, Finds(regex, name, rules));
      if (found) matching.push_back(schema);
    }
    if (matching.empty()) property.Add(part->other_properties);
    for (const Schema* schema : matching) property.Add(schema);
  }
  return property;
}

std::vector<std::string> Conjunction::PropertyNames() const {
  std::vector<std::string> names;
  absl::flat_hash_set<std::string> seen;
  const auto add = [&](const std::string& name) {
    if (seen.insert(name).second) names.push_back(name);
  };
  for (const Schema* part : parts_) {
    if (!part->properties) continue;
    for (const auto& property : *part->properties) add(property.first);
  }
  for (const Schema* part : parts_) std::ranges::for_each(part->required, add);
  return names;
}

bool Conjunction::Requires(std::string_view name) const {
  return std::ranges::any_of(
      parts_, [&](const Schema* part) { return std::ranges::count(part->required, name) > 0; });
}

bool Conjunction::WritesOtherProperties() const {
  bool lists = false;
  bool invites = false;
  for (const Schema* part : parts_) {
    const Schema* other = part->other_properties;
    lists |= part->properties.has_value();
    invites |= !part->pattern_properties.empty() || (other != nullptr && other->types != 0);
  }
  return invites || !lists;
}

absl::StatusOr<bool> Validates(JsonView value, const Conjunction& schemas, Rules& rules) {
  return Validator(rules).Fits(value, schemas, 0);
}

absl::StatusOr<bool> Excludes(const Conjunction& schemas, const Conjunction& rival, Rules& rules) {
  return ExcludesWithin(schemas, rival, rules, kMaxExclusionDepth);
}

}  // namespace parley::grammar
