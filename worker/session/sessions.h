#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "worker/session/executor.h"
#include "worker/session/janitor.h"
#include "worker/session/reply_stream.h"
#include "worker/session/served_model.h"
#include "worker/session/session_table.h"
#include "worker/session/store/session_store.h"
#include "worker/session/turn_request.h"

namespace parley {

struct SessionOptions {
  absl::Duration default_ttl = absl::Hours(30 * 24);
  int64_t copy_bytes = int64_t{256} << 20;  // For this worker's copies of sessions.
  int64_t max_session_bytes = int64_t{64} << 20;
  // How long a turn waits for the cancellation of the one before it, which may still be on its way.
  absl::Duration cancel_grace = absl::Milliseconds(250);
  absl::Duration janitor_period = absl::Seconds(2);
};

struct NewSession {
  SessionKey key;          // An empty id asks for a random one.
  std::string request_id;  // May be empty.
  std::optional<absl::Duration> ttl;
  std::vector<Message> messages;
  std::string adapter;
  ChatSettings settings;
};

struct ForkRequest {
  SessionKey parent;
  std::string request_id;
  // At most one of the two.
  std::optional<int> turn;
  std::optional<int> message_count;
};

enum class Detail { kSummary, kHistory };

struct SessionView {
  SessionInfo info;
  std::vector<Message> messages;
  std::vector<int32_t> token_ids;
  std::vector<int32_t> attention_mask;
  ChatSettings settings;
};

struct NumberedTurn {
  int number = 0;
  TurnRecord record;
};

// The rules of sessions, on one worker. Thread-safe. Calls wait for the store, but never for the
// engine. sessions.cc has a session's life, and turns.cc its turns.
class Sessions {
 public:
  // Finished turns are committed on `executor`, which must be stopped before this is destroyed.
  Sessions(const ServedModel& model, SessionStore& store, Executor& executor,
           const SessionOptions& options);

  absl::StatusOr<SessionView> Create(const NewSession& request);
  absl::StatusOr<SessionView> Get(const SessionKey& key, Detail detail);
  absl::StatusOr<SessionView> Fork(const ForkRequest& request, Detail detail);
  absl::Status Delete(const SessionKey& key);

  // Starts a turn. Unless this fails, the outcome goes to `stream`.
  absl::Status Generate(const TurnRequest& request, const std::shared_ptr<ReplyStream>& stream);
  // Takes the request's session, request_id, expected_turn and messages.
  absl::StatusOr<SessionView> Append(const TurnRequest& request, Detail detail);
  absl::StatusOr<SessionView> Stop(const SessionKey& key, const std::string& request_id,
                                   int keep_tokens, Detail detail);

 private:
  // Fills `lease`. Returns the turn that already has the request's id, or else nothing, and then
  // the request may go ahead.
  absl::StatusOr<std::optional<NumberedTurn>> Admit(std::optional<SessionTable::Lease>& lease,
                                                    const TurnRequest& request,
                                                    const std::string& digest);
  void Finish(const std::shared_ptr<Attempt>& attempt, Reply reply);
  SessionView View(SessionCopy& copy, Detail detail) const;
  SessionView MakeView(const SessionInfo& info, const Conversation& conversation,
                       Encoding& encoding) const;

  const ServedModel& model_;
  SessionStore& store_;
  Executor& executor_;
  const SessionOptions options_;
  SessionTable table_;
  Janitor janitor_;
};

}  // namespace parley
