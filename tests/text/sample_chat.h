#pragma once

#include <string>
#include <vector>

#include "common/json.h"
#include "worker/text/chat_template.h"

namespace parley {

inline std::string TextOf(JsonView json) { return std::string(json.string().value_or("")); }

// A chat as scripts/fixtures/text_samples.py writes it.
struct SampleChat {
  explicit SampleChat(JsonView json)
      : add_generation_prompt(json["add_generation_prompt"].boolean().value_or(true)),
        variables(json["variables"].is_null() ? "" : json["variables"].Minified()) {
    for (const JsonView entry : json["messages"].items()) {
      Message message{TextOf(entry["role"]), TextOf(entry["content"]),
                      TextOf(entry["reasoning_content"])};
      message.tool_call_id = TextOf(entry["tool_call_id"]);
      for (const JsonView call : entry["tool_calls"].items()) {
        message.tool_calls.push_back({TextOf(call["id"]), TextOf(call["function"]["name"]),
                                      call["function"]["arguments"].Minified()});
      }
      messages.push_back(message);
    }
    for (const JsonView tool : json["tools"].items()) tools.push_back(tool.Minified());
  }

  Chat chat() const {
    const absl::Time today = absl::FromCivil(absl::CivilDay(2025, 3, 9), absl::UTCTimeZone());
    return {messages, tools, today, add_generation_prompt, variables};
  }

  std::vector<Message> messages;
  std::vector<std::string> tools;
  bool add_generation_prompt;
  std::string variables;
};

}  // namespace parley
