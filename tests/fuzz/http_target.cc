#include "absl/strings/str_split.h"
#include "common/json.h"
#include "common/log.h"
#include "common/unicode.h"
#include "gateway/openai/completion_writer.h"
#include "gateway/openai/response_writer.h"
#include "tests/fuzz/targets.h"

namespace parley::fuzz {
namespace {

// gRPC refuses a message whose strings are not UTF-8.
void CheckSendable(const v1::GenerateRequest& request) {
  PARLEY_CHECK(v1::GenerateRequest().ParseFromString(request.SerializeAsString()));
}

void CheckReply(openai::ReplyWriter& writer, int choices, bool stream) {
  v1::GenerateResponse piece;
  piece.set_text("\n\ndata: \"");
  piece.add_token_ids(1);
  piece.add_logprobs(-1);
  (*piece.mutable_token_bytes())[1] = "\xF0\x9F";
  piece.set_finish_reason(v1::FINISH_REASON_STOP);
  std::string body;
  for (int i = choices; i-- > 0;) body += writer.Add(i, piece);
  body += writer.Finish();
  PARLEY_CHECK(CheckUtf8(body).ok());
  for (const absl::string_view line : absl::StrSplit(body, '\n', absl::SkipEmpty())) {
    std::string_view json(line.data(), line.size());
    if (stream && (json.starts_with("event: response.") || json == "data: [DONE]")) continue;
    PARLEY_CHECK(json.starts_with(stream ? "data: {" : "{") && json.ends_with('}'));
  }
}

bool CheckApiError(const absl::Status& status) {
  const openai::ApiError error = openai::ApiError::From(status);
  PARLEY_CHECK(error.http_status == 400 && error.message.size() < 1000);
  PARLEY_CHECK(CheckUtf8(error.message).ok());
  return false;
}

bool CheckCompletion(const absl::StatusOr<openai::CompletionRequest>& request) {
  if (!request.ok()) return CheckApiError(request.status());
  CheckSendable(request->choices.at(0));
  CheckReply(*MakeCompletionWriter(*request, "m"), request->choices.size(), request->stream);
  return true;
}

bool CheckResponse(const absl::StatusOr<openai::ResponseRequest>& request) {
  if (!request.ok()) return CheckApiError(request.status());
  CheckSendable(request->generate);
  const std::string& options = request->generate.template_options();
  PARLEY_CHECK(options.empty() || JsonDocument::Parse(options).ok());
  if (const auto id = openai::ResponseId::Parse(request->previous_response_id)) {
    PARLEY_CHECK(openai::ResponseId::Parse(id->ToString()).value().ToString() == id->ToString());
  }
  CheckReply(*MakeResponseWriter(*request, {}, "m"), 1, request->stream);
  return true;
}

bool CheckBody(std::string_view body) {
  return CheckCompletion(openai::CompletionRequest::ReadChat(body)) +
             CheckCompletion(openai::CompletionRequest::ReadText(body)) +
             CheckResponse(openai::ResponseRequest::Read(body)) >
         0;
}

std::vector<std::string> Bodies() {
  return {
      R"({"model":"m","n":2,"seed":1,"stream":true,"stream_options":{"include_usage":true},
"messages":[{"role":"user","content":[{"type":"text","text":"a"}]},{"role":"assistant",
"reasoning":"r","tool_calls":[{"id":"1","function":{"name":"f","arguments":"{}"}}]},
{"role":"tool","tool_call_id":"1","content":"b"}],"top_logprobs":2,"max_tokens":3,
"tools":[{"type":"function","function":{"name":"f","parameters":{"type":"object"}}}],
"tool_choice":{"type":"function","function":{"name":"f"}},"reasoning_effort":"none",
"response_format":{"type":"json_schema","json_schema":{"schema":{}}}})",
      R"({"prompt":[[1,2],"b"],"logprobs":1,"stop":["a"],"top_k":-1,"top_p":0.5,"best_of":1})",
      R"({"prompt":"é","echo":true,"n":3,"structured_outputs":{"choice":["a"]},"logit_bias":{}})",
      R"({"instructions":"i","previous_response_id":"resp_ab~cd_1_2_1_ff_00","stream":true,
"input":[{"role":"user","content":"a"},{"type":"reasoning","summary":[],"content":[]},
{"type":"function_call","call_id":"1","name":"f","arguments":"{}"},
{"type":"function_call_output","call_id":"1","output":"b"}],"metadata":{"k":1},
"tools":[{"type":"function","name":"f","strict":true}],"text":{"format":{"type":"json_object"}},
"reasoning":{"effort":"low"},"chat_template_kwargs":{"a":[1.5]},"truncation":"auto",
"include":["message.output_text.logprobs"],"store":false})"};
}

}  // namespace

Target HttpTarget() { return {"http", CheckBody, Bodies}; }

}  // namespace parley::fuzz
