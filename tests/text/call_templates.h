#pragma once

#include <string>

namespace parley {

// Templates that write a call as each family does.
inline std::string CallTemplate(const std::string& call) {
  return "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}"
         "{% set f = c.function %}" +
         call + "{% endfor %}{% endfor %}";
}
inline constexpr char kHermes[] =
    R"({{ '<tool_call>\n' + f | tojson + '\n</tool_call>' }}{# </think> #})";
inline constexpr char kMistral[] = "[TOOL_CALLS] [{{ f | tojson }}]";
inline constexpr char kMistralArgs[] = "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}";
inline constexpr char kLlama[] =
    R"({"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}})";

}  // namespace parley
