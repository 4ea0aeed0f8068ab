#include "worker/service/requests.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "common/random_id.h"
#include "common/session_id.h"
#include "common/status.h"
#include "common/unicode.h"
#include "common/worker_flags.h"
#include "worker/model/adapters/adapter.h"
#include "worker/service/structure_requests.h"
#include "worker/session/message_proto.h"

namespace parley {
namespace {

// docs/api.md states these.
constexpr size_t kMaxIdBytes = 128;
constexpr size_t kMaxForkIdBytes = kMaxIdBytes + 1 + 32;
constexpr size_t kMaxNameBytes = 4096;
constexpr size_t kMaxTextBytes = 8 << 20;
constexpr int kMaxMessages = 16384;
constexpr int kMaxStops = 64;
constexpr size_t kMaxStopBytes = 1024;

// A caller's text, cut short and made safe to show.
std::string Quoted(const std::string& text) {
  constexpr size_t kShown = 160;
  return absl::StrFormat("\"%s\"", absl::Utf8SafeCEscape(Shortened(text, kShown)));
}

absl::Status CheckText(std::string_view field, const std::string& text, size_t max_bytes) {
  if (text.size() > max_bytes) {
    return InvalidArgument("%s has %d bytes; the limit is %d", field, text.size(), max_bytes);
  }
  if (std::any_of(text.begin(), text.end(), absl::ascii_iscntrl)) {
    return InvalidArgument("%s is %s; it must have no control characters", field, Quoted(text));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> RequestIdOrRandom(const std::string& id) {
  RETURN_IF_ERROR(CheckText("request_id", id, kMaxIdBytes));
  return id.empty() ? RandomId() : id;
}

absl::Status CheckModel(const ServedModel& model, const std::string& name,
                        const std::string& adapter = "") {
  if (!name.empty() && name != model.name) {
    return Error(absl::StatusCode::kNotFound, "model is %s; this replica serves \"%s\"",
                 Quoted(name), model.name);
  }
  RETURN_IF_ERROR(CheckText("adapter", adapter, kMaxNameBytes));
  return model.FindAdapter(adapter).status();
}

absl::Status CheckAtLeast(std::string_view field, int value, int min) {
  if (value >= min) return absl::OkStatus();
  return InvalidArgument("%s is %d; it must be at least %d", field, value, min);
}

// Tokenizing takes time, so text that no context could hold is refused by its size.
absl::Status CheckTextSize(std::string_view field, size_t bytes) {
  if (bytes <= kMaxTextBytes) return absl::OkStatus();
  return Error(absl::StatusCode::kOutOfRange, "%s has %d bytes; the limit for one request is %d",
               field, bytes, kMaxTextBytes);
}

absl::StatusOr<std::vector<Message>> ReadMessages(
    const google::protobuf::RepeatedPtrField<v1::Message>& protos) {
  if (protos.size() > kMaxMessages) {
    return InvalidArgument("messages has %d entries; the limit for one request is %d",
                           protos.size(), kMaxMessages);
  }
  size_t bytes = 0;
  for (int i = 0; i < protos.size(); ++i) {
    const std::string& role = protos[i].role();
    if (role != "system" && role != "developer" && role != "user" && role != "assistant" &&
        role != "tool") {
      return InvalidArgument(
          "messages[%d].role is %s; it must be system, developer, user, assistant or tool", i,
          Quoted(role));
    }
    bytes += protos[i].ByteSizeLong();
  }
  RETURN_IF_ERROR(CheckTextSize("messages", bytes));
  return MessagesFromProto(protos);
}

absl::StatusOr<std::vector<int32_t>> ReadTokens(
    const ServedModel& model, std::string_view field,
    const google::protobuf::RepeatedField<int32_t>& tokens) {
  for (int i = 0; i < tokens.size(); ++i) {
    if (tokens[i] < 0 || tokens[i] >= model.vocab_size) {
      return InvalidArgument("%s[%d] is %d; it must be from 0 to %d", field, i, tokens[i],
                             model.vocab_size - 1);
    }
  }
  return std::vector<int32_t>(tokens.begin(), tokens.end());
}

// Takes the fields that GenerateRequest and TokenizeRequest share.
template <typename Proto>
absl::Status ReadText(const Proto& proto, TurnRequest& request) {
  ASSIGN_OR_RETURN(request.messages, ReadMessages(proto.messages()));
  if (proto.has_prompt()) request.prompt = proto.prompt();
  ASSIGN_OR_RETURN(request.settings, ReadChatSettings(proto.tools(), proto.template_options()));
  if (request.is_raw() && !request.settings.empty()) {
    return InvalidArgument("tools and template_options go only with messages");
  }
  return CheckTextSize("prompt", proto.prompt().size());
}

absl::Status ReadInput(const ServedModel& model, const v1::GenerateRequest& proto,
                       TurnRequest& request) {
  const bool has_messages = !proto.messages().empty();
  const bool has_tokens = !proto.token_ids().empty();
  if (has_messages + proto.has_prompt() + has_tokens > 1) {
    return InvalidArgument(
        "%s and %s are both set; set exactly one of messages, prompt and token_ids",
        has_messages ? "messages" : "prompt", has_tokens ? "token_ids" : "prompt");
  }
  ASSIGN_OR_RETURN(request.token_ids, ReadTokens(model, "token_ids", proto.token_ids()));
  RETURN_IF_ERROR(ReadText(proto, request));
  const auto& mask = proto.attention_mask();
  if (!mask.empty() && !has_tokens) {
    return InvalidArgument("attention_mask has %d entries, but it goes only with token_ids",
                           mask.size());
  }
  for (int i = 0; i < mask.size(); ++i) {
    if (mask[i] != 0 && mask[i] != 1) {
      return InvalidArgument("attention_mask[%d] is %d; it must be 0 or 1", i, mask[i]);
    }
  }
  request.attention_mask.assign(mask.begin(), mask.end());
  return absl::OkStatus();
}

absl::StatusOr<SamplingChoices> ReadSampling(const v1::Sampling& proto) {
  struct Range {
    float min, max;
    const char* words;
  };
  constexpr float kLargest = std::numeric_limits<float>::max();
  constexpr Range kNotNegative = {0, kLargest, "finite and at least 0"};
  constexpr Range kProbability = {0, 1, "from 0 to 1"};
  // The logits that it scales must stay finite.
  constexpr Range kFactor = {0.001f, 1000, "from 0.001 to 1000"};
  constexpr Range kPenalty = {-2, 2, "from -2 to 2"};
  absl::Status status;
  const auto read = [&](const char* field, bool is_set, float value,
                        const Range& range) -> std::optional<float> {
    if (!is_set) return std::nullopt;
    if (std::isnan(value) || value < range.min || value > range.max) {
      status.Update(InvalidArgument("sampling.%s is %g; it must be %s", field, value, range.words));
    }
    return value;
  };
  SamplingChoices choices = {
      .temperature =
          read("temperature", proto.has_temperature(), proto.temperature(), kNotNegative),
      .top_p = read("top_p", proto.has_top_p(), proto.top_p(), kProbability),
      .min_p = read("min_p", proto.has_min_p(), proto.min_p(), kProbability),
      .repetition_penalty = read("repetition_penalty", proto.has_repetition_penalty(),
                                 proto.repetition_penalty(), kFactor),
      .presence_penalty = read("presence_penalty", proto.has_presence_penalty(),
                               proto.presence_penalty(), kPenalty),
      .frequency_penalty = read("frequency_penalty", proto.has_frequency_penalty(),
                                proto.frequency_penalty(), kPenalty)};
  RETURN_IF_ERROR(status);
  RETURN_IF_ERROR(CheckAtLeast("sampling.top_k", proto.top_k(), 0));
  if (proto.has_top_k()) choices.top_k = proto.top_k();
  if (proto.has_seed()) choices.seed = proto.seed();
  return choices;
}

absl::StatusOr<std::vector<std::string>> ReadStops(const ServedModel& model,
                                                   const v1::GenerateRequest& proto) {
  if (proto.stop_size() > kMaxStops) {
    return InvalidArgument("stop has %d strings; the limit is %d", proto.stop_size(), kMaxStops);
  }
  for (int i = 0; i < proto.stop_size(); ++i) {
    if (proto.stop(i).empty() || proto.stop(i).size() > kMaxStopBytes) {
      return InvalidArgument("stop[%d] has %d bytes; it must have from 1 to %d", i,
                             proto.stop(i).size(), kMaxStopBytes);
    }
  }
  if (!proto.stop().empty() && model.tokenizer == nullptr) {
    return InvalidArgument("stop needs a tokenizer, and model \"%s\" has none", model.name);
  }
  return std::vector<std::string>(proto.stop().begin(), proto.stop().end());
}

absl::Status ReadReplyOptions(const ServedModel& model, const v1::GenerateRequest& proto,
                              TurnRequest& request) {
  RETURN_IF_ERROR(CheckAtLeast("max_new_tokens", proto.max_new_tokens(), 0));
  if (proto.has_max_new_tokens()) request.max_new_tokens = proto.max_new_tokens();
  ASSIGN_OR_RETURN(request.stop, ReadStops(model, proto));
  const int most_top = std::min(kMaxTopLogprobs, model.vocab_size);
  if (proto.top_logprobs() < 0 || proto.top_logprobs() > most_top) {
    return InvalidArgument("top_logprobs is %d; it must be from 0 to %d", proto.top_logprobs(),
                           most_top);
  }
  if (!v1::Overflow_IsValid(proto.overflow())) {
    return InvalidArgument("overflow is %d; it must be OVERFLOW_REFUSE or OVERFLOW_DROP_OLDEST",
                           static_cast<int>(proto.overflow()));
  }
  ASSIGN_OR_RETURN(request.format, ReadTextFormat(proto));
  RETURN_IF_ERROR(CheckText("tool_choice", proto.tool_choice(), kMaxIdBytes));
  request.tool_choice = proto.tool_choice();
  request.parallel_tool_calls = !proto.has_parallel_tool_calls() || proto.parallel_tool_calls();
  request.ignore_eos = proto.ignore_eos();
  request.logprobs = proto.return_logprobs() || proto.top_logprobs() > 0;
  request.top_logprobs = proto.top_logprobs();
  request.prompt_logprobs = proto.return_prompt_logprobs();
  request.drop_oldest = proto.overflow() == v1::OVERFLOW_DROP_OLDEST;
  return absl::OkStatus();
}

absl::StatusOr<Reply> ReadResume(const ServedModel& model, const v1::Resume& proto,
                                 const TurnRequest& request) {
  if (!proto.model_fingerprint().empty() && proto.model_fingerprint() != model.model_fingerprint) {
    return Error(absl::StatusCode::kFailedPrecondition,
                 "resume.model_fingerprint is %s; this replica's weights and tokenizer are \"%s\"",
                 Quoted(proto.model_fingerprint()), model.model_fingerprint);
  }
  Reply delivered;
  ASSIGN_OR_RETURN(delivered.token_ids, ReadTokens(model, "resume.token_ids", proto.token_ids()));
  const int logprobs = request.logprobs ? delivered.size() : 0;
  const int tops = request.top_logprobs > 0 ? delivered.size() : 0;
  if (proto.logprobs_size() != logprobs || proto.top_logprobs_size() != tops) {
    return InvalidArgument(
        "resume has %d logprobs and %d top_logprobs; for this request it must have %d and %d",
        proto.logprobs_size(), proto.top_logprobs_size(), logprobs, tops);
  }
  delivered.logprobs.assign(proto.logprobs().begin(), proto.logprobs().end());
  for (const v1::TopLogprobs& top : proto.top_logprobs()) {
    if (top.token_ids_size() != request.top_logprobs ||
        top.logprobs_size() != request.top_logprobs) {
      return InvalidArgument("each of resume.top_logprobs must have %d token_ids and logprobs",
                             request.top_logprobs);
    }
    for (int i = 0; i < request.top_logprobs; ++i) {
      delivered.top.push_back({top.token_ids(i), top.logprobs(i)});
    }
  }
  return delivered;
}

// Takes the fields that name a turn.
template <typename Proto>
absl::Status ReadTurnNames(const std::string& tenant, const Proto& proto, TurnRequest& request) {
  ASSIGN_OR_RETURN(request.session, ReadSessionKey(tenant, proto.session_id()));
  if (proto.has_expected_turn()) request.expected_turn = proto.expected_turn();
  return CheckAtLeast("expected_turn", proto.expected_turn(), 0);
}

}  // namespace

absl::StatusOr<SessionKey> ReadSessionKey(const std::string& tenant, const std::string& id) {
  if (id.empty()) return InvalidArgument("session_id is empty; it must name a session");
  RETURN_IF_ERROR(CheckText("session_id", id, kMaxForkIdBytes));
  return SessionKey{tenant, id};
}

absl::Status CheckAdapterChange(const ServedModel& model, const std::string& model_name,
                                const std::string& adapter) {
  RETURN_IF_ERROR(CheckModel(model, model_name));
  return CheckAdapterName(adapter);
}

absl::Status CheckRequestId(const std::string& id) {
  if (id.empty()) return InvalidArgument("request_id is empty; it must name a turn");
  return CheckText("request_id", id, kMaxIdBytes);
}

absl::Status CheckName(std::string_view field, const std::string& name) {
  return CheckText(field, name, kMaxNameBytes);
}

absl::StatusOr<TurnRequest> ReadRequest(const ServedModel& model, const std::string& tenant,
                                        const v1::GenerateRequest& proto) {
  RETURN_IF_ERROR(CheckModel(model, proto.model(), proto.adapter()));
  TurnRequest request = {.session = {.tenant = tenant}, .adapter = proto.adapter()};
  ASSIGN_OR_RETURN(request.request_id, RequestIdOrRandom(proto.request_id()));
  if (!proto.session_id().empty()) {
    RETURN_IF_ERROR(ReadTurnNames(tenant, proto, request));
  } else if (proto.expected_turn() != 0) {
    return InvalidArgument("expected_turn is %d, but there is no session_id",
                           proto.expected_turn());
  }
  RETURN_IF_ERROR(ReadInput(model, proto, request));
  ASSIGN_OR_RETURN(request.sampling, ReadSampling(proto.sampling()));
  RETURN_IF_ERROR(ReadReplyOptions(model, proto, request));
  ASSIGN_OR_RETURN(request.delivered, ReadResume(model, proto.resume(), request));
  for (const auto& entry : proto.resume().adapter_fingerprints()) {
    request.delivered_by[entry.first] = entry.second;
  }
  return request;
}

absl::StatusOr<TurnRequest> ReadRequest(const ServedModel& model,
                                        const v1::TokenizeRequest& proto) {
  RETURN_IF_ERROR(CheckModel(model, proto.model()));
  if (proto.has_prompt() != proto.messages().empty()) {
    return InvalidArgument("prompt and messages are both %s; set exactly one",
                           proto.has_prompt() ? "set" : "unset");
  }
  TurnRequest request;
  RETURN_IF_ERROR(ReadText(proto, request));
  return request;
}

absl::StatusOr<NewSession> ReadRequest(const ServedModel& model, const std::string& tenant,
                                       const v1::CreateSessionRequest& proto) {
  RETURN_IF_ERROR(CheckModel(model, proto.model(), proto.adapter()));
  RETURN_IF_ERROR(CheckText("session_id", proto.session_id(), kMaxIdBytes));
  RETURN_IF_ERROR(CheckText("request_id", proto.request_id(), kMaxIdBytes));
  if (proto.session_id().find(kForkSeparator) != std::string::npos) {
    return InvalidArgument("session_id is %s; it must have no '%c', which marks forks",
                           Quoted(proto.session_id()), kForkSeparator);
  }
  NewSession session = {.key = {tenant, proto.session_id()},
                        .request_id = proto.request_id(),
                        .adapter = proto.adapter()};
  if (proto.has_ttl()) {
    session.ttl = absl::Seconds(proto.ttl().seconds()) + absl::Nanoseconds(proto.ttl().nanos());
    if (*session.ttl < kMinSessionTtl || *session.ttl > kMaxSessionTtl) {
      return InvalidArgument(
          "ttl is %s; it must be from %s to %s", absl::FormatDuration(*session.ttl),
          absl::FormatDuration(kMinSessionTtl), absl::FormatDuration(kMaxSessionTtl));
    }
  }
  ASSIGN_OR_RETURN(session.messages, ReadMessages(proto.messages()));
  ASSIGN_OR_RETURN(session.settings, ReadChatSettings(proto.tools(), proto.template_options()));
  return session;
}

absl::StatusOr<TurnRequest> ReadRequest(const std::string& tenant,
                                        const v1::AppendMessagesRequest& proto) {
  TurnRequest request;
  RETURN_IF_ERROR(ReadTurnNames(tenant, proto, request));
  ASSIGN_OR_RETURN(request.request_id, RequestIdOrRandom(proto.request_id()));
  if (proto.messages().empty()) return InvalidArgument("messages is empty; it needs at least one");
  ASSIGN_OR_RETURN(request.messages, ReadMessages(proto.messages()));
  return request;
}

absl::StatusOr<ForkRequest> ReadRequest(const std::string& tenant,
                                        const v1::ForkSessionRequest& proto) {
  ForkRequest request;
  ASSIGN_OR_RETURN(request.parent, ReadSessionKey(tenant, proto.session_id()));
  ASSIGN_OR_RETURN(request.request_id, RequestIdOrRandom(proto.request_id()));
  if (proto.has_turn()) request.turn = proto.turn();
  if (proto.has_message_count()) request.message_count = proto.message_count();
  return request;
}

}  // namespace parley
