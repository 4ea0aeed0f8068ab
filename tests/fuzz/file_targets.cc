// Files that people write: calibration text, and tokens.

#include "absl/strings/str_replace.h"
#include "common/access/tokens_file.h"
#include "common/log.h"
#include "tests/fuzz/targets.h"
#include "worker/quantize/samples.h"

namespace parley::fuzz {
namespace {

std::string WithCrlf(std::string_view text) {
  return absl::StrReplaceAll(std::string(text), {{"\r\n", "\r\n"}, {"\n", "\r\n"}});
}

// The input is the file's extension, a zero byte, and the file.
bool CheckCalibration(std::string_view input) {
  static const ModelText text = ModelText::Load("tests/fixtures/models/tiny-chat").value();
  constexpr SampleNeeds kNeeds = {
      .sample_tokens = 12, .calibration_tokens = 200, .held_out_tokens = 30};
  const std::string_view extension = input.substr(0, input.find('\0'));
  if (extension != "txt" && extension != "json" && extension != "jsonl") return false;
  input.remove_prefix(std::min(input.size(), extension.size() + 1));
  const auto read = [&](std::string_view content) {
    return ReadSamples(Scratch("samples." + std::string(extension), content), text,
                       text.tokenizer->size(), kNeeds);
  };
  const absl::StatusOr<SampleSets> sets = read(input);
  if (!sets.ok()) return CheckRefusal(sets.status());

  PARLEY_CHECK(!sets->calibration.empty());
  PARLEY_CHECK(CountTokens(sets->calibration) <= kNeeds.calibration_tokens);
  PARLEY_CHECK(CountTokens(sets->held_out) <= kNeeds.held_out_tokens);
  for (const Samples& samples : {sets->calibration, sets->held_out}) {
    for (const Tokens& sample : samples) {
      PARLEY_CHECK(sample.size() >= 2 && sample.size() <= kNeeds.sample_tokens);
      for (const int32_t id : sample) PARLEY_CHECK(id >= 0 && id < text.tokenizer->size());
    }
  }
  PARLEY_CHECK(read(WithCrlf(input)).value().calibration == sets->calibration);
  return true;
}

std::vector<std::string> CalibrationSeeds() {
  const std::string zero(1, '\0');
  return {"txt" + zero + "A first line, with a café 😀.\n\n" + std::string(120, 'x') + " and on\n",
          "jsonl" + zero + R"({"text":"Some words to read."}
{"prompt":"Two and two?","completion":" Four."}

{"instruction":"Add.","input":"1, 2","output":"3"}
{"input_ids":[5,6,7,511]}
{"conversations":[{"from":"human","value":"Hi"},{"from":"gpt","value":"Hello"}]})",
          "json" + zero + R"([{"tools":[{"type":"function","function":{"name":"f"}}],"messages":[
{"role":"user","content":[{"type":"text","text":"a"}]},{"role":"assistant","reasoning":"r",
"tool_calls":[{"id":"1","function":{"name":"f","arguments":{"a":1}}}]},
{"role":"tool","tool_call_id":"1","content":"b"}]},"Bare text.",
{"prompt":[{"role":"user","content":"a"}],"chosen":[{"role":"assistant","content":"b"}]}])"};
}

// Every token of the seeds holds this, and no message may.
constexpr char kSecret[] = "s3cr3t";

bool CheckTokens(std::string_view text) {
  const absl::StatusOr<TokensFile> file = ParseTokensFile(text, {});
  const absl::StatusOr<std::vector<std::string>> secrets = ParseSecrets(text);
  for (const absl::Status& status : {file.status(), secrets.status()}) {
    PARLEY_CHECK(status.message().find(kSecret) == std::string::npos);
  }
  PARLEY_CHECK(ParseSecrets(WithCrlf(text)) == secrets);
  PARLEY_CHECK(ParseTokensFile(WithCrlf(text), {}).status() == file.status());
  if (secrets.ok()) PARLEY_CHECK(std::ranges::all_of(*secrets, IsToken));
  if (!file.ok()) return secrets.ok() || CheckRefusal(file.status());
  for (const auto& [token, identity] : file->by_token) {
    PARLEY_CHECK(IsToken(token) && IsTenantName(identity.tenant) && token != "admin");
    const Quota& quota = file->quotas.at(identity.tenant);
    for (const QuotaKind& kind : kQuotaKinds) PARLEY_CHECK(quota.*kind.limit >= 0);
  }
  return true;
}

std::vector<std::string> TokensSeeds() {
  return {
      "# Ours\nalice s3cr3t_1 admin max-running=2\n\nalice\ts3cr3t_2 # Old\r\n"
      "bob@x.y s3cr3t#3 requests-per-minute=60 tokens-per-minute=0\n",
      "s3cr3t_new\n# Until May\ns3cr3t_old\n"};
}

}  // namespace

Target CalibrationTarget() { return {"calibration", CheckCalibration, CalibrationSeeds}; }
Target TokensTarget() { return {"tokens", CheckTokens, TokensSeeds}; }

}  // namespace parley::fuzz
