#include "worker/service/quality.h"

#include "common/status.h"
#include "common/text_file.h"

namespace parley {
namespace {

absl::StatusOr<Passage> ReadOwnPassage(const Tokenizer* tokenizer, const std::string& file) {
  if (tokenizer == nullptr) return InvalidArgument("the model has no tokenizer to read it with");
  Passage passage = {.name = "--quality-text", .required = true};
  ASSIGN_OR_RETURN(const std::string text, ReadTextFile(file));
  ASSIGN_OR_RETURN(passage.tokens, tokenizer->Encode(text));
  return passage;
}

}  // namespace

absl::StatusOr<std::vector<Passage>> ReadPassages(const Tokenizer* tokenizer,
                                                  const std::string& own_file) {
  std::vector<Passage> passages;
  if (tokenizer != nullptr) {
    for (const PassageText& built_in : BuiltInPassages()) {
      passages.push_back({.name = std::string(built_in.name)});
      ASSIGN_OR_RETURN(passages.back().tokens, tokenizer->Encode(built_in.text));
    }
  }
  if (!own_file.empty()) {
    absl::StatusOr<Passage> own = ReadOwnPassage(tokenizer, own_file);
    RETURN_IF_ERROR(WithContext(own.status(), "--quality-text"));
    passages.push_back(*std::move(own));
  }
  return passages;
}

std::string FormatQuality(const QualityReport& report) {
  std::string text = absl::StrFormat("quality check: %s, in %.1f s\n",
                                     report.passed() ? "passed" : "failed", report.seconds);
  for (const PassageScore& passage : report.passages) {
    absl::StrAppendFormat(&text, "  %-16s %6.2f nats a token, over %d tokens\n", passage.name,
                          passage.loss, passage.tokens);
  }
  if (!report.passages.empty()) {
    absl::StrAppendFormat(&text, "  %-16s %6.2f; a uniform guess scores %.2f\n", "all", report.loss,
                          report.chance_loss);
  }
  if (report.passed()) {
    absl::StrAppendFormat(&text, "  error of the first layer against the plain kernels: %.2g\n",
                          report.kernel_error);
  }
  if (report.quantization_loss) {
    absl::StrAppendFormat(&text,
                          "  KL divergence from the checkpoint as it is: %.4f nats a token\n",
                          *report.quantization_loss);
  }
  if (!report.passed()) {
    absl::StrAppendFormat(&text, "  failed at \"%s\": %s\n", report.failed_stage, report.failure);
  }
  return text;
}

}  // namespace parley
