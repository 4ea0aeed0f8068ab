#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "common/access/guard.h"
#include "parley/feed/v1/feed.grpc.pb.h"
#include "parley/v1/inference.pb.h"

namespace parley {

class FeedWriter;

// The replica's end of gateways' feeds, which feed.proto explains. Thread-safe.
class FeedService final : public feed::v1::Feed::CallbackService {
 public:
  explicit FeedService(const Guard& guard);

  grpc::ServerWriteReactor<feed::v1::Batch>* OpenFeed(
      grpc::CallbackServerContext* context, const feed::v1::OpenFeedRequest* request) override;

  // Null if no such feed is open.
  std::shared_ptr<FeedWriter> Find(const std::string& id) const;

 private:
  friend class FeedWriter;

  const Guard& guard_;
  mutable absl::Mutex mu_;
  absl::flat_hash_map<std::string, std::shared_ptr<FeedWriter>> open_ ABSL_GUARDED_BY(mu_);
};

// One GenerateStream call's way into the feed that it names, if it names one.
class FeedInlet {
 public:
  FeedInlet(const FeedService& feeds, grpc::CallbackServerContext& call);

  // Every piece must be offered, in order. If this is false, write the piece on the call.
  bool Offer(const v1::GenerateResponse& piece);

 private:
  grpc::CallbackServerContext& call_;
  std::shared_ptr<FeedWriter> feed_;  // Null once a piece has gone on the call.
  uint64_t number_ = 0;
  int fed_pieces_ = 0;
  size_t fed_bytes_ = 0;
};

}  // namespace parley
