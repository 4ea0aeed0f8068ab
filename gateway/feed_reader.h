#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "parley/feed/v1/feed.grpc.pb.h"

namespace parley {

// The gateway's end of one replica's feed, which feed.proto explains. Thread-safe.
class FeedReader final : public grpc::ClientReadReactor<feed::v1::Batch> {
 public:
  // Any of these may still come just after Leave.
  class Listener {
   public:
    virtual ~Listener() = default;
    // Gets the call's pieces in order, under the feed's lock, so it must only keep them.
    virtual void Keep(std::string piece) = 0;
    // Follows Keep, with no lock held.
    virtual void OnKept() = 0;
    // No more pieces will come.
    virtual void OnFeedEnd() = 0;
  };

  // It reads until the stream breaks or Close is called, and keeps itself until then.
  static std::shared_ptr<FeedReader> Open(const std::shared_ptr<grpc::ChannelInterface>& channel,
                                          const std::string& gateway_secret);
  void Close() { context_.TryCancel(); }
  bool ended() const;

  // Names the feed in a call that is about to start, and returns the number to Leave with. Does
  // nothing if the feed is not open.
  std::optional<uint64_t> Join(grpc::ClientContext& call, std::shared_ptr<Listener> listener);
  void Leave(uint64_t call);

 private:
  void OnReadDone(bool ok) override;
  void OnDone(const grpc::Status& status) override;

  std::shared_ptr<FeedReader> self_;
  grpc::ClientContext context_;
  feed::v1::OpenFeedRequest request_;
  feed::v1::Batch batch_;

  mutable absl::Mutex mu_;
  std::string id_ ABSL_GUARDED_BY(mu_);  // Empty until the first batch.
  bool ended_ ABSL_GUARDED_BY(mu_) = false;
  uint64_t calls_ ABSL_GUARDED_BY(mu_) = 0;
  absl::flat_hash_map<uint64_t, std::shared_ptr<Listener>> listeners_ ABSL_GUARDED_BY(mu_);
};

}  // namespace parley
