#include "worker/text/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <string>

#include "common/status.h"
#include "common/unicode.h"

namespace parley {
namespace {

PCRE2_SPTR Units(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

std::string Describe(int error) {
  PCRE2_UCHAR message[256] = {};
  pcre2_get_error_message(error, message, sizeof message);
  return reinterpret_cast<const char*>(message);
}

// The default limit on backtracking would refuse a few megabytes of plain spaces.
pcre2_match_context* GenerousLimits() {
  static pcre2_match_context* const context = [] {
    pcre2_match_context* made = pcre2_match_context_create(nullptr);
    pcre2_set_match_limit(made, 500'000'000);
    return made;
  }();
  return context;
}

}  // namespace

absl::StatusOr<Pattern> Pattern::Regex(std::string_view expression) {
  // The files are written for Oniguruma, whose \s leaves out U+180E.
  std::string source;
  for (size_t i = 0; i < expression.size(); ++i) {
    const std::string_view unit = expression.substr(i, expression[i] == '\\' ? 2 : 1);
    source += unit == "\\s" ? "\\p{White_Space}" : unit == "\\S" ? "\\P{White_Space}" : unit;
    i += unit.size() - 1;
  }
  return Compile(source, PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C);
}

absl::StatusOr<Pattern> Pattern::Literal(std::string_view text) {
  return Compile(text, PCRE2_LITERAL);
}

absl::StatusOr<Pattern> Pattern::Compile(std::string_view source, uint32_t options) {
  int error = 0;
  size_t offset = 0;
  pcre2_code* code =
      pcre2_compile(Units(source), source.size(), options | PCRE2_UTF, &error, &offset, nullptr);
  if (code == nullptr) return InvalidArgument("bad pattern \"%s\": %s", source, Describe(error));
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
  Pattern pattern;
  pattern.code_.reset(code, pcre2_code_free);
  return pattern;
}

absl::Status Pattern::ForEachMatch(std::string_view text,
                                   absl::FunctionRef<void(size_t, size_t)> on_match) const {
  // Nested calls share it, so the bounds are copied out before `on_match` runs.
  thread_local const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> data(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const size_t* bounds = pcre2_get_ovector_pointer(data.get());
  for (size_t from = 0; from < text.size();) {
    const int result = pcre2_match(code_.get(), Units(text), text.size(), from, PCRE2_NO_UTF_CHECK,
                                   data.get(), GenerousLimits());
    if (result == PCRE2_ERROR_NOMATCH) break;
    if (result < 0) return InvalidArgument("cannot split the text: %s", Describe(result));
    const size_t begin = bounds[0], end = bounds[1];
    from = end > begin ? end : NextCharacter(text, end);
    on_match(begin, end);
  }
  return absl::OkStatus();
}

}  // namespace parley
