#include "worker/session/sessions.h"

#include <algorithm>
#include <utility>

#include "common/random_id.h"
#include "common/session_id.h"
#include "common/status.h"
#include "worker/session/context.h"
#include "worker/session/stable_hash.h"

namespace parley {
namespace {

// The turn in which a fork ends.
absl::StatusOr<int> LastTurnOfFork(const Conversation& past, const ForkRequest& request) {
  if (!request.message_count) {
    const int turn = request.turn.value_or(past.turns());
    if (turn >= 0 && turn <= past.turns()) return turn;
    return InvalidArgument("turn is %d; it must be from 0 to the session's %d", turn, past.turns());
  }
  if (past.kind == SessionKind::kRaw) {
    return InvalidArgument("message_count is set, but a raw session has no messages; set turn");
  }
  const int count = *request.message_count;
  if (count < 0 || count > past.messages.size()) {
    return InvalidArgument("message_count is %d; it must be from 0 to the session's %d", count,
                           past.messages.size());
  }
  const auto too_early = [&](const Conversation::Mark& mark) { return mark.messages < count; };
  return std::partition_point(past.marks.begin(), past.marks.end(), too_early) - past.marks.begin();
}

SessionKey ForkKey(const SessionInfo& parent, const ForkRequest& request) {
  StableHash digest;
  digest.Add("parent", parent.incarnation).Add("request", request.request_id);
  digest.Add("turn", request.turn.value_or(-1)).Add("messages", request.message_count.value_or(-1));
  const std::string& id = parent.key.id;
  return {parent.key.tenant, std::string(RootSessionId(id)) + kForkSeparator + digest.Hex()};
}

}  // namespace

Sessions::Sessions(const ServedModel& model, SessionStore& store, Executor& executor,
                   const SessionOptions& options)
    : model_(model),
      store_(store),
      executor_(executor),
      options_(options),
      table_(store, *model.engine, options.copy_bytes),
      janitor_(store, table_, options.janitor_period) {}

absl::StatusOr<SessionView> Sessions::Create(const NewSession& request) {
  SessionInfo session = {.key = request.key,
                         .model = model_.name,
                         .adapter = request.adapter,
                         .ttl = request.ttl.value_or(options_.default_ttl)};
  if (session.key.id.empty()) session.key.id = RandomId();
  RETURN_IF_ERROR(CheckSettings(model_, request.settings));
  const TurnRecord opening = Conversation::Opening(request.messages, request.settings);
  Conversation conversation;
  conversation.today = opening.today;
  conversation.settings = opening.settings;
  if (!request.messages.empty()) {
    RETURN_IF_ERROR(CheckNewMessages(model_, conversation, request.messages));
  }
  RETURN_IF_ERROR(conversation.Append(opening));
  session.kind = conversation.kind;
  if (!request.request_id.empty()) {
    StableHash digest;
    digest.Add("request", request.request_id).Add("model", model_.name);
    digest.Add("adapter", request.adapter);
    AddMessages(digest, request.messages);
    AddSettings(digest, request.settings);
    session.origin = digest.Hex();
  }

  const absl::StatusOr<SessionInfo> created = store_.Create(session, opening);
  if (created.ok()) {
    Encoding encoding;
    return MakeView(*created, conversation, encoding);
  }
  if (absl::IsAlreadyExists(created.status()) && !session.origin.empty()) {
    ASSIGN_OR_RETURN(const SessionStore::Found found, store_.Find(session.key));
    if (found.session.origin == session.origin) return Get(session.key, Detail::kHistory);
  }
  return created.status();
}

absl::StatusOr<SessionView> Sessions::Get(const SessionKey& key, Detail detail) {
  if (detail == Detail::kSummary) {
    ASSIGN_OR_RETURN(SessionStore::Found found, store_.Find(key));
    return SessionView{.info = std::move(found.session)};
  }
  const SessionTable::Lease copy = table_.Lock(key);
  RETURN_IF_ERROR(copy->Refresh().status());
  return View(*copy, detail);
}

absl::StatusOr<SessionView> Sessions::Fork(const ForkRequest& request, Detail detail) {
  SessionInfo fork;
  {
    const SessionTable::Lease parent = table_.Lock(request.parent);
    RETURN_IF_ERROR(parent->Refresh().status());
    const Conversation& past = parent->conversation();
    fork = {.key = ForkKey(parent->info(), request),
            .model = parent->info().model,
            .adapter = parent->info().adapter,
            .ttl = parent->info().ttl};
    ASSIGN_OR_RETURN(fork.turns, LastTurnOfFork(past, request));
    ASSIGN_OR_RETURN(TurnRecord last, parent->ReadTurn(fork.turns));
    if (request.message_count && *request.message_count < past.marks[fork.turns].messages) {
      const int before = fork.turns == 0 ? 0 : past.marks[fork.turns - 1].messages;
      last.messages.resize(*request.message_count - before);
      last.reply.reset();
    }
    if (fork.turns > 0 || !last.messages.empty()) fork.kind = past.kind;
    const absl::Status created = store_.Create(fork, last, &parent->info()).status();
    if (!absl::IsAlreadyExists(created)) RETURN_IF_ERROR(created);  // A retry finds its fork.
  }
  const SessionTable::Lease copy = table_.Lock(fork.key);
  RETURN_IF_ERROR(copy->Refresh().status());
  const absl::StatusOr<AdapterTable::Entry> adapter = model_.FindAdapter(fork.adapter);
  if (fork.model == model_.name && adapter.ok()) {
    // So that the KV stays if the parent is deleted before the fork's first turn.
    const Conversation& past = copy->conversation();
    absl::StatusOr<Context> context = PastContext(model_, past, past.dropped_turns, copy->encoding);
    if (context.ok() && !context->tokens.empty()) {
      CacheContext claim = {.tokens = std::move(context->tokens),
                            .hidden_from = std::move(context->hidden_from),
                            .cache_owner = copy->info().incarnation};
      SetScope(fork.key.tenant, adapter->get(), claim);
      model_.engine->ClaimCache(std::move(claim));
    }
  }
  return View(*copy, detail);
}

absl::Status Sessions::Delete(const SessionKey& key) {
  ASSIGN_OR_RETURN(const std::string incarnation, store_.Delete(key));
  table_.Forget(incarnation);
  return absl::OkStatus();
}

SessionView Sessions::View(SessionCopy& copy, Detail detail) const {
  if (detail == Detail::kSummary) return {.info = copy.info()};
  return MakeView(copy.info(), copy.conversation(), copy.encoding);
}

SessionView Sessions::MakeView(const SessionInfo& info, const Conversation& conversation,
                               Encoding& encoding) const {
  SessionView view = {.info = info,
                      .messages = conversation.messages,
                      .token_ids = conversation.token_ids,
                      .attention_mask = conversation.AttentionMask(),
                      .settings = conversation.settings};
  if (conversation.kind == SessionKind::kChat && info.model == model_.name) {
    // The messages are the session, so they are returned even if the template now refuses them.
    absl::StatusOr<Context> context = PastContext(model_, conversation, 0, encoding);
    if (context.ok()) view.token_ids = std::move(context->tokens);
    view.attention_mask.assign(view.token_ids.size(), 1);
  }
  return view;
}

}  // namespace parley
