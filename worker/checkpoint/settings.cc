#include "worker/checkpoint/settings.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <list>
#include <nlohmann/json.hpp>

#include "common/status.h"
#include "common/text_file.h"
#include "common/unicode.h"

namespace parley {
namespace {

using Json = nlohmann::json;

constexpr size_t kMaxQuotedBytes = 120;

// Deeper values are not printed, since the library recurses to do it.
std::string Quote(const Json& value) {
  const bool flat =
      std::all_of(value.begin(), value.end(), [](const Json& item) { return item.is_primitive(); });
  return flat ? value.dump(-1, ' ', true).substr(0, kMaxQuotedBytes) : "a nested value";
}

}  // namespace

struct Settings::Document {
  std::string name;
  Json root;
  std::list<Json> defaults;
  absl::Status status;
};

Settings::Settings() : document_(std::make_shared<Document>()) {}

absl::StatusOr<Settings> Settings::Parse(std::string_view text, const std::string& name) {
  Settings settings;
  Document& document = *settings.document_;
  document.name = name;
  try {
    document.root = Json::parse(text);
  } catch (const Json::exception& error) {
    const std::string_view reason = error.what();  // It starts with "[json.exception.NAME] ".
    return InvalidArgument("%s is not valid JSON: %s", name,
                           Shortened(reason.substr(reason.find(' ') + 1), 2 * kMaxQuotedBytes));
  }
  if (!document.root.is_object()) return InvalidArgument("%s is not a JSON object", name);
  settings.value_ = &document.root;
  return settings;
}

absl::StatusOr<Settings> Settings::Read(const std::filesystem::path& file) {
  if (access(file.c_str(), F_OK) != 0) return absl::ErrnoToStatus(errno, file.string());
  ASSIGN_OR_RETURN(const std::string text, ReadTextFile(file));
  return Parse(text, file.filename().string());
}

absl::StatusOr<Settings> Settings::ReadIfPresent(const std::filesystem::path& file) {
  absl::StatusOr<Settings> settings = Read(file);
  return absl::IsNotFound(settings.status()) ? Settings() : settings;
}

Settings Settings::Child(const Json* value, std::string path) const {
  Settings child = *this;
  child.value_ = value;
  child.defaults_ = nullptr;
  child.path_ = std::move(path);
  return child;
}

Settings Settings::operator[](std::string_view key) const {
  const std::string name(key);
  if (present() && !value_->is_object()) Refuse("it must be an object");
  const Json* value = Mentions(key) ? &value_->at(name) : nullptr;
  if (value == nullptr && defaults_ != nullptr && defaults_->contains(name))
    value = &defaults_->at(name);
  return Child(value, path_.empty() ? name : path_ + "." + name);
}

Settings Settings::WithDefaults(std::string_view defaults) const {
  Settings settings = *this;
  settings.defaults_ = &document_->defaults.emplace_back(Json::parse(defaults));
  return settings;
}

bool Settings::present() const { return value_ != nullptr && !value_->is_null(); }

bool Settings::Mentions(std::string_view key) const {
  return present() && value_->contains(std::string(key));
}

bool Settings::is_list() const { return present() && value_->is_array(); }

bool Settings::Equals(std::string_view text) const {
  return present() && value_->is_string() && Text() == text;
}

int64_t Settings::Integer(int64_t least, int64_t most, std::optional<int64_t> fallback) const {
  if (!present() && fallback) return *fallback;
  if (present() && value_->is_number()) {
    const auto number = value_->get<double>();
    if (number >= static_cast<double>(least) && number <= static_cast<double>(most) &&
        number == std::floor(number)) {
      return static_cast<int64_t>(number);
    }
  }
  Refuse(absl::StrFormat("it must be a whole number from %d to %d", least, most));
  return least;
}

double Settings::Number(double least, double most, std::optional<double> fallback) const {
  if (!present() && fallback) return *fallback;
  if (present() && value_->is_number()) {
    const auto number = value_->get<double>();
    if (number >= least && number <= most) return number;
  }
  Refuse(absl::StrFormat("it must be a number from %g to %g", least, most));
  return least;
}

bool Settings::Flag(bool fallback) const {
  if (present() && value_->is_boolean()) return value_->get<bool>();
  if (present()) Refuse("it must be true or false");
  return fallback;
}

std::string Settings::Text(std::optional<std::string_view> fallback) const {
  if (present() && value_->is_string()) return value_->get<std::string>();
  if (present() || !fallback) Refuse("it must be a string");
  return std::string(fallback.value_or(""));
}

std::vector<Settings> Settings::List() const {
  if (!present()) return {};
  if (!is_list()) return {*this};
  std::vector<Settings> items;
  for (const Json& item : *value_) {
    items.push_back(Child(&item, absl::StrFormat("%s[%d]", path_, items.size())));
  }
  return items;
}

std::vector<std::string> Settings::Keys() const {
  std::vector<std::string> keys;
  if (present() && value_->is_object()) {
    for (auto item = value_->begin(); item != value_->end(); ++item) keys.push_back(item.key());
  } else if (present()) {
    Refuse("it must be an object");
  }
  return keys;
}

void Settings::Refuse(std::string_view reason) const {
  document_->status.Update(InvalidArgument("%s: %s is %s: %s", document_->name, path_,
                                           present() ? Quote(*value_) : "missing", reason));
}

absl::Status Settings::status() const { return document_->status; }

}  // namespace parley
