#include "cli/structure_flags.h"

#include <nlohmann/json.hpp>

#include "cli/client.h"
#include "common/status.h"
#include "common/text_file.h"

namespace parley {
namespace {

using Json = nlohmann::ordered_json;

// The server judges the JSON itself.
absl::StatusOr<std::string> ReadJsonText(std::string_view flag, std::string text) {
  if (const size_t start = text.find_first_not_of(" \t\r\n");
      start != std::string::npos && text[start] != '{' && text[start] != '[') {
    const absl::StatusOr<std::string> content = ReadSettingsFile(text);
    RETURN_IF_ERROR(WithContext(content.status(), flag));
    if (content->empty()) return InvalidArgument("%s: %s is empty", flag, text);
    text = *content;
  }
  return text;
}

// Takes each tool as Parley's API has it, or wrapped as OpenAI's does.
absl::Status AddTools(const std::string& text, v1::GenerateRequest& request) {
  try {
    const Json tools = Json::parse(text);
    for (const Json& entry : tools.is_array() ? tools : Json::array({tools})) {
      const Json& function = entry.contains("function") ? entry["function"] : entry;
      v1::Tool& tool = *request.add_tools();
      tool.set_name(function.at("name").get<std::string>());
      tool.set_description(function.value("description", ""));
      if (function.contains("parameters")) tool.set_parameters(function["parameters"].dump());
      tool.set_strict(function.value("strict", false));
    }
    return absl::OkStatus();
  } catch (const Json::exception& error) {
    return InvalidArgument(
        "--tools must be a list of objects with a name, and perhaps a description and parameters: "
        "%s",
        error.what());
  }
}

}  // namespace

absl::Status StructureFlags::Apply(v1::GenerateRequest& request) const {
  ASSIGN_OR_RETURN(*request.mutable_json_schema(), ReadJsonText("--json-schema", json_schema));
  request.set_json_object(json_object);
  request.set_regex(regex);
  request.mutable_choices()->Add(choices.begin(), choices.end());
  request.set_tool_choice(tool_choice);
  if (one_tool_call) request.set_parallel_tool_calls(false);
  ASSIGN_OR_RETURN(*request.mutable_template_options(),
                   ReadJsonText("--template-options", template_options));
  ASSIGN_OR_RETURN(const std::string listed, ReadJsonText("--tools", tools));
  return listed.empty() ? absl::OkStatus() : AddTools(listed, request);
}

void AddStructureFlags(FlagSet& flags, StructureFlags* structure) {
  flags.AddString("json-schema", "JSON|FILE", &structure->json_schema,
                  "Reply with JSON that is valid against it");
  flags.AddSwitch("json-object", &structure->json_object, "Reply with any JSON object");
  flags.AddString("regex", "PATTERN", &structure->regex, "Reply with text that it matches");
  flags.AddList("choice", "TEXT", &structure->choices, "Reply with one of these");
  flags.AddString("tools", "JSON|FILE", &structure->tools, "A list of tools that a chat may call");
  flags.AddString("tool-choice", "CHOICE", &structure->tool_choice,
                  "auto, none, required or a tool's name");
  flags.AddSwitch("one-tool-call", &structure->one_tool_call, "Allow at most one call in a reply");
  flags.AddString("template-options", "JSON|FILE", &structure->template_options,
                  "Variables for the chat template");
}

}  // namespace parley
