#include "worker/session/conversation.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"
#include "common/json.h"
#include "kernels/step_plan.h"

namespace parley {
namespace {

int64_t BytesOf(const Message& message) {
  int64_t bytes = sizeof(Message) + message.content.size() + message.reasoning.size() +
                  message.tool_call_id.size();
  for (const ToolCall& call : message.tool_calls) {
    bytes += sizeof(ToolCall) + call.id.size() + call.name.size() + call.arguments.size();
  }
  return bytes;
}

int64_t BytesOf(const ChatSettings& settings) {
  int64_t bytes = std::ssize(settings.template_options);
  for (const Tool& tool : settings.tools) {
    bytes += sizeof(Tool) + tool.name.size() + tool.description.size() + tool.parameters.size();
  }
  return bytes;
}

// A call that was cut short is left out, since no template could write it.
Message MessageOf(const Reply& reply) {
  Message message = {.role = "assistant", .content = reply.text};
  for (ReplyPart& part : reply.JoinedParts()) {
    if (part.call == ReplyPart::kReasoning) {
      message.reasoning = std::move(part.text);
    } else if (JsonDocument::Parse(part.text).ok()) {
      message.tool_calls.push_back(
          {std::move(part.id), std::move(part.name), std::move(part.text)});
    }
  }
  return message;
}

}  // namespace

TurnRecord Conversation::Opening(std::vector<Message> messages, ChatSettings settings) {
  // Midnight, so that a template which prints the time gives one day's requests the same prefix.
  const absl::TimeZone utc = absl::UTCTimeZone();
  return {.messages = std::move(messages),
          .today = absl::FromCivil(absl::ToCivilDay(absl::Now(), utc), utc),
          .settings = std::move(settings)};
}

absl::Status Conversation::Append(const TurnRecord& turn) {
  if (marks.empty()) today = turn.today;
  const Mark before = marks.empty() ? Mark() : marks.back();
  int padding = before.tokens - before.positions;
  if (turn.raw) {
    kind = SessionKind::kRaw;
    tokenizer = turn.raw->tokenizer;
    for (const int32_t index : turn.raw->hidden) {
      if (index < 0 || index >= before.tokens) {
        return absl::DataLossError("a stored turn hides a token that its session does not have");
      }
      hidden_from[index] = std::min(hidden_from[index], before.positions);
    }
    token_ids.insert(token_ids.end(), turn.raw->token_ids.begin(), turn.raw->token_ids.end());
    if (turn.reply) {
      token_ids.insert(token_ids.end(), turn.reply->token_ids.begin(), turn.reply->token_ids.end());
    }
    hidden_from.resize(token_ids.size(), kNeverHidden);
    for (const int32_t index : turn.raw->padding) hidden_from[before.tokens + index] = kPadding;
    padding += turn.raw->padding.size();
  } else if (!turn.messages.empty() || turn.reply) {
    kind = SessionKind::kChat;
    messages.insert(messages.end(), turn.messages.begin(), turn.messages.end());
    if (turn.reply) messages.push_back(MessageOf(*turn.reply));
  }
  if (!turn.settings.empty()) settings = settings.With(turn.settings);
  bytes += BytesOf(turn.settings);
  if (turn.reply) dropped_turns = turn.reply->end.dropped_turns;

  const int tokens = static_cast<int>(token_ids.size());
  marks.push_back({static_cast<int>(messages.size()), tokens, tokens - padding});
  bytes += sizeof(Mark) + (tokens - before.tokens) * 2 * sizeof(int32_t);
  for (size_t i = before.messages; i < messages.size(); ++i) bytes += BytesOf(messages[i]);
  return absl::OkStatus();
}

std::vector<int32_t> Conversation::AttentionMask() const {
  std::vector<int32_t> mask(hidden_from.size());
  std::transform(hidden_from.begin(), hidden_from.end(), mask.begin(),
                 [](int32_t position) { return position == kNeverHidden; });
  return mask;
}

}  // namespace parley
