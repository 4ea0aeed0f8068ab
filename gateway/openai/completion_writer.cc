#include "gateway/openai/completion_writer.h"

#include <algorithm>
#include <ctime>
#include <utility>

#include "common/random_id.h"
#include "common/unicode.h"
#include "gateway/openai/reply_parts.h"

namespace parley::openai {
namespace {

constexpr char kDone[] = "data: [DONE]\n\n";

Json FinishReason(const v1::GenerateResponse& piece) {
  switch (piece.finish_reason()) {
    case v1::FINISH_REASON_UNSPECIFIED:
      return nullptr;
    case v1::FINISH_REASON_LENGTH:
      return "length";
    case v1::FINISH_REASON_TOOL_CALLS:
      return "tool_calls";
    default:
      return "stop";
  }
}

Json ToolCall(const v1::ToolCallPiece& piece, bool streamed) {
  Json call = {{"function", {{"arguments", piece.arguments()}}}};
  if (streamed) call["index"] = piece.index();
  if (!piece.id().empty()) {
    call["id"] = piece.id();
    call["type"] = "function";
    call["function"]["name"] = piece.name();
  }
  return call;
}

class CompletionWriter final : public ReplyWriter {
 public:
  CompletionWriter(const CompletionRequest& request, const std::string& model)
      : n_(request.n),
        chat_(request.chat),
        stream_(request.stream),
        streams_usage_(request.streams_usage),
        logprobs_(request.choices[0].return_logprobs()) {
    const char* chat_object = stream_ ? "chat.completion.chunk" : "chat.completion";
    body_ = {{"id", (chat_ ? "chatcmpl-" : "cmpl-") + RandomId()},
             {"object", chat_ ? chat_object : "text_completion"},
             {"created", std::time(nullptr)},
             {"model", model},
             {"choices", Json::array()}};
    if (streams_usage_) body_["usage"] = nullptr;
    for (const v1::GenerateRequest& choice : request.choices) {
      choices_.push_back({.echo = request.echo ? choice.prompt() : "",
                          .offset = CountCharacters(choice.prompt())});
    }
  }

  std::string Add(int index, const v1::GenerateResponse& piece) override {
    Choice& state = choices_[index];
    const bool last = piece.finish_reason() != v1::FINISH_REASON_UNSPECIFIED;
    if (last) Count(index, piece);
    const bool silent = piece.text().empty() && piece.reasoning().empty() &&
                        piece.tool_calls().empty() && !logprobs_;
    if (silent && state.begun && !last) return "";

    Json choice = chat_ ? ChatChoice(state, piece) : TextChoice(state, piece);
    state.begun = true;
    choice["index"] = index;
    choice["finish_reason"] = FinishReason(piece);
    body_["choices"][stream_ ? 0 : index] = std::move(choice);
    return stream_ ? Event(body_) : "";
  }

  std::string Finish() override {
    body_["usage"] = {
        {"prompt_tokens", prompt_tokens_},
        {"completion_tokens", generated_tokens_},
        {"total_tokens", prompt_tokens_ + generated_tokens_},
        {"prompt_tokens_details", {{"cached_tokens", cached_tokens_}}},
        {"completion_tokens_details", {{"reasoning_tokens", reasoning_tokens_}}},
    };
    if (!stream_) return Dump(body_);
    body_["choices"].clear();
    return (streams_usage_ ? Event(body_) : "") + kDone;
  }

  std::string Fail(const ApiError& error) override {
    return Event({{"error", ErrorObject(error)}});
  }

 private:
  struct Choice {
    bool begun = false;
    std::string echo;
    size_t offset = 0;  // Of the next token, in characters from the prompt's start.
  };

  // A prompt counts once, however many choices it has.
  void Count(int index, const v1::GenerateResponse& last) {
    body_["system_fingerprint"] = last.fingerprint();
    generated_tokens_ += last.usage().generated_tokens();
    reasoning_tokens_ += last.usage().reasoning_tokens();
    if (index % n_ != 0) return;
    prompt_tokens_ += last.usage().prompt_tokens();
    cached_tokens_ += last.usage().cached_tokens();
  }

  Json ChatChoice(const Choice& state, const v1::GenerateResponse& piece) const {
    Json message = Json::object();
    if (!state.begun) message["role"] = "assistant";
    if (!piece.text().empty() || !state.begun) {
      message["content"] = piece.tool_calls().empty() ? Json(piece.text()) : OrNull(piece.text());
    }
    if (!piece.reasoning().empty()) {
      // Clients know one name or the other.
      message["reasoning"] = message["reasoning_content"] = piece.reasoning();
    }
    for (const v1::ToolCallPiece& call : piece.tool_calls()) {
      message["tool_calls"].push_back(ToolCall(call, stream_));
    }
    if (!stream_) message["refusal"] = nullptr;
    Json choice;
    choice[stream_ ? "delta" : "message"] = std::move(message);
    Json& logprobs = choice["logprobs"];
    if (logprobs_) AppendLogprobs(piece, logprobs["content"] = Json::array());
    return choice;
  }

  Json TextChoice(Choice& state, const v1::GenerateResponse& piece) const {
    return {{"text", std::exchange(state.echo, {}) + piece.text()},
            {"logprobs", logprobs_ ? TextLogprobs(state, piece) : Json()}};
  }

  static Json TextLogprobs(Choice& state, const v1::GenerateResponse& piece) {
    Json tokens = Json::array(), logprobs = tokens, tops = tokens, offsets = tokens;
    for (int i = 0; i < std::min(piece.logprobs_size(), piece.token_ids_size()); ++i) {
      const std::string& token = TokenBytes(piece, piece.token_ids(i));
      tokens.push_back(token);
      logprobs.push_back(FiniteLogprob(piece.logprobs(i)));
      offsets.push_back(state.offset);
      state.offset += CountCharacters(token);
      Json likeliest = {{token, logprobs.back()}};
      if (i < piece.top_logprobs_size()) {
        const v1::TopLogprobs& top = piece.top_logprobs(i);
        for (int k = 0; k < top.token_ids_size(); ++k) {
          likeliest.emplace(TokenBytes(piece, top.token_ids(k)), FiniteLogprob(top.logprobs(k)));
        }
      }
      tops.push_back(std::move(likeliest));
    }
    return {{"tokens", std::move(tokens)},
            {"token_logprobs", std::move(logprobs)},
            {"top_logprobs", std::move(tops)},
            {"text_offset", std::move(offsets)}};
  }

  const int n_;
  const bool chat_, stream_, streams_usage_, logprobs_;
  Json body_;  // In a stream, the latest chunk.
  std::vector<Choice> choices_;
  int64_t prompt_tokens_ = 0, cached_tokens_ = 0, generated_tokens_ = 0, reasoning_tokens_ = 0;
};

}  // namespace

std::unique_ptr<ReplyWriter> MakeCompletionWriter(const CompletionRequest& request,
                                                  const std::string& model) {
  return std::make_unique<CompletionWriter>(request, model);
}

}  // namespace parley::openai
