#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "tests/session/test_store.h"
#include "worker/session/sessions.h"

namespace parley {

using Ids = std::vector<int32_t>;

// An engine that says what the test tells it to, when it tells it to.
class ScriptedEngine final : public Engine {
 public:
  struct Run {
    // Gives the listener these tokens, and finishes if it or the request's limits say so.
    void Say(const Ids& tokens);
    void Finish(absl::Status status = absl::OkStatus());

    GenerationRequest request;
    std::shared_ptr<GenerationListener> listener;  // Null once it has finished.
    std::shared_ptr<std::atomic<bool>> cancelled;
    int said = 0;
  };

  absl::StatusOr<GenerationHandle> Submit(GenerationRequest request,
                                          std::shared_ptr<GenerationListener> listener) override;
  void PurgeCache(std::string owner) override;
  void ClaimCache(CacheContext context) override { claims.push_back(std::move(context)); }
  absl::Status Borrow(absl::FunctionRef<absl::Status(Backend&)> /*use*/) override {
    return absl::UnimplementedError("there is no back end");
  }
  EngineLoad Load() const override { return {}; }

  bool Purged(const std::string& owner);

  std::deque<Run> runs;
  std::vector<CacheContext> claims;

 private:
  std::mutex mu_;
  std::set<std::string> purged_;
};

inline namespace test {

// The caller's side of one Generate.
class Caller {
 public:
  Caller();

  // Takes the pieces that are there.
  void Read();
  // Takes pieces until the stream ends.
  absl::Status Wait();

  std::shared_ptr<ReplyStream> stream;
  ScriptedEngine::Run* run = nullptr;  // Null unless the engine was asked.
  std::vector<std::string> texts;      // One for each piece.
  Reply joined;
  ReplyPiece last;

 private:
  std::optional<absl::Status> outcome_;
};

}  // namespace test

// The session layer of one worker, with one of the tokenizers in tests/fixtures/text.
struct ScriptedWorker {
  explicit ScriptedWorker(const std::string& url, const std::string& tokenizer_name = "qwen",
                          const std::string& template_name = "thinking",
                          const SessionOptions& options = FastOptions());
  ~ScriptedWorker() { executor.Stop(); }

  static SessionOptions FastOptions();

  Ids Tokens(const std::string& text) const;
  // The text's tokens, and the end token.
  Ids Answer(const std::string& text) const;

  Caller Start(const TurnRequest& request);
  // A whole turn, in which the engine says `tokens`.
  Caller Turn(const TurnRequest& request, const Ids& tokens);
  void Create(const std::string& id, std::vector<Message> messages = {});
  SessionView Get(const std::string& id);
  // The messages' contents, joined by '|'.
  std::string Transcript(const std::string& id);

  ScriptedEngine engine;
  std::unique_ptr<const Tokenizer> tokenizer;
  std::unique_ptr<const ChatTemplate> chat_template;
  ServedModel model;
  std::unique_ptr<SessionStore> store;
  Executor executor;
  Sessions sessions;
};

inline SessionKey Key(const std::string& id) { return {"default", id}; }

// An empty `session` is a request with no session.
TurnRequest Ask(const std::string& session, const std::string& request_id, const std::string& text);
TurnRequest Raw(const std::string& session, const std::string& request_id, Ids tokens,
                Ids mask = {});

}  // namespace parley
