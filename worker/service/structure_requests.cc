#include "worker/service/structure_requests.h"

#include <algorithm>
#include <set>

#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "common/json.h"
#include "common/status.h"
#include "worker/session/message_proto.h"

namespace parley {
namespace {

// docs/structured.md states these.
constexpr size_t kMaxFieldBytes = 512 << 10;
constexpr int kMaxTools = 256;
constexpr size_t kMaxToolNameBytes = 128;

absl::Status CheckSize(std::string_view field, size_t bytes) {
  if (bytes <= kMaxFieldBytes) return absl::OkStatus();
  return InvalidArgument("%s has %d bytes; the limit is %d", field, bytes, kMaxFieldBytes);
}

absl::Status CheckObject(std::string_view field, const std::string& json) {
  if (json.empty()) return absl::OkStatus();
  const absl::StatusOr<JsonDocument> document = JsonDocument::Parse(json);
  RETURN_IF_ERROR(WithContext(document.status(), field));
  if (document->root().is_object()) return absl::OkStatus();
  return InvalidArgument("%s must be a JSON object", field);
}

}  // namespace

absl::StatusOr<TextFormat> ReadTextFormat(const v1::GenerateRequest& proto) {
  std::vector<std::string> set;
  if (!proto.json_schema().empty()) set.emplace_back("json_schema");
  if (proto.json_object()) set.emplace_back("json_object");
  if (!proto.regex().empty()) set.emplace_back("regex");
  if (!proto.choices().empty()) set.emplace_back("choices");
  if (set.empty()) return TextFormat();
  if (set.size() > 1) {
    return InvalidArgument("%s are set; set at most one", absl::StrJoin(set, " and "));
  }
  size_t bytes = proto.json_schema().size() + proto.regex().size();
  for (const std::string& choice : proto.choices()) {
    if (choice.find('\0') != std::string::npos) return InvalidArgument("choices has a NUL");
    bytes += choice.size() + 1;
  }
  RETURN_IF_ERROR(CheckSize(set[0], bytes));
  return TextFormat{
      .json_schema = proto.json_object() ? R"({"type": "object"})" : proto.json_schema(),
      .regex = proto.regex(),
      .choices = {proto.choices().begin(), proto.choices().end()}};
}

absl::StatusOr<ChatSettings> ReadChatSettings(
    const google::protobuf::RepeatedPtrField<v1::Tool>& tools,
    const std::string& template_options) {
  if (tools.size() > kMaxTools) {
    return InvalidArgument("tools has %d entries; the limit is %d", tools.size(), kMaxTools);
  }
  size_t bytes = 0;
  std::set<std::string_view> names;
  for (int i = 0; i < tools.size(); ++i) {
    const std::string& name = tools[i].name();
    RETURN_IF_ERROR(CheckSize("tools", bytes += tools[i].ByteSizeLong()));
    if (name.empty() || name.size() > kMaxToolNameBytes ||
        !std::ranges::all_of(name, IsToolNameCharacter)) {
      return InvalidArgument(
          "tools[%d].name is \"%.160s\"; it must be 1 to %d letters, digits and characters of "
          "_-.:/",
          i, absl::CEscape(name), kMaxToolNameBytes);
    }
    if (!names.insert(name).second) return InvalidArgument("two tools are named \"%s\"", name);
    RETURN_IF_ERROR(CheckObject(absl::StrFormat("tools[%d].parameters", i), tools[i].parameters()));
  }
  RETURN_IF_ERROR(CheckSize("template_options", template_options.size()));
  RETURN_IF_ERROR(CheckObject("template_options", template_options));
  return ChatSettings{ToolsFromProto(tools), template_options};
}

}  // namespace parley
