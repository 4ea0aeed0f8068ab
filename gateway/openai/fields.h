#pragma once

#include <cstdint>
#include <initializer_list>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "common/json.h"

namespace parley::openai {

// Reads one JSON object of a request. Null is the same as absent, and a field that nobody asks for
// is refused. The first mistake is kept for ReadBody to return, and reading goes on past it. Each
// message starts with the field's path.
class Fields {
 public:
  using Reader = absl::FunctionRef<void(Fields&)>;
  using Names = std::initializer_list<std::string_view>;

  static absl::Status ReadBody(std::string_view body, Reader read);

  JsonView Take(std::string_view key);
  std::optional<bool> Bool(std::string_view key);
  std::optional<float> Number(std::string_view key);
  std::optional<int32_t> Int(std::string_view key, int32_t min,
                             int32_t max = std::numeric_limits<int32_t>::max());
  std::optional<std::string> String(std::string_view key);
  std::string RequiredString(std::string_view key);
  // Empty if it is absent.
  std::string OneOf(std::string_view key, Names allowed);
  // One string, or a list of them.
  std::vector<std::string> Strings(std::string_view key);
  // An object that is passed on as text, with its keys in order.
  std::optional<std::string> ObjectText(std::string_view key);
  void Object(std::string_view key, Reader read);
  void EachObject(std::string_view key, Reader read);

  void Require(std::string_view key);
  // For fields that cannot change the result.
  void Ignore(Names keys);
  // For an unsupported field, which may only have one of the JSON values that change nothing.
  void Neutral(std::string_view key, Names values);
  // `complaint` goes on from the field's path: "is empty".
  void Refuse(std::string_view key, std::string_view complaint);
  void Expected(std::string_view key, std::string_view what);

 private:
  Fields(JsonView object, std::string path, absl::Status* status);
  static void Read(JsonView object, std::string path, absl::Status* status, Reader read);
  std::string PathOf(std::string_view key) const;

  const JsonView object_;
  const std::string path_;
  absl::Status* const status_;
  std::vector<std::string_view> taken_;
};

}  // namespace parley::openai
