#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>

#include "absl/synchronization/mutex.h"
#include "gateway/feed_reader.h"
#include "parley/v1/inference.grpc.pb.h"

namespace parley {

// One GenerateStream call to a replica. Its pieces come by the replica's feed and then on the call,
// and it hands them on in order, one at a time. It reads the call no faster than that, so a slow
// reader fills its own stream's window and no more, and the replica joins the tokens that wait.
class Upstream final : public grpc::ClientReadReactor<v1::GenerateResponse>,
                       public FeedReader::Listener,
                       public std::enable_shared_from_this<Upstream> {
 public:
  // Never called by two threads at once.
  class Reader {
   public:
    virtual ~Reader() = default;
    // The piece is valid, and nothing more is called, until Next.
    virtual void OnPiece(const v1::GenerateResponse& piece) = 0;
    // The last call. If a piece was lost with the feed, the status is UNAVAILABLE.
    virtual void OnUpstreamEnd(const grpc::Status& status) = 0;
  };

  // `feed` may be null. `reader` and `context` must last until OnUpstreamEnd.
  Upstream(Reader& reader, grpc::ClientContext& context, std::shared_ptr<FeedReader> feed)
      : reader_(reader), context_(context), feed_(std::move(feed)) {}

  // The caller must hold a reference during these, since the reader may end within them.
  void Start(v1::Inference::Stub& stub, const v1::GenerateRequest& request);
  // Follows each OnPiece. Unless `wanted`, no more pieces come, and the call must be cancelled.
  void Next(bool wanted);

 private:
  enum class Own { kReading, kWaiting, kHandedOn, kEnded };

  void OnReadDone(bool ok) override;
  void OnDone(const grpc::Status& status) override;
  void Keep(std::string piece) override;
  void OnKept() override;
  void OnFeedEnd() override;

  // Does whatever can be done now, after releasing the lock.
  void Advance(absl::ReleasableMutexLock& lock) ABSL_NO_THREAD_SAFETY_ANALYSIS;
  int FedPieces() const;

  Reader& reader_;
  grpc::ClientContext& context_;
  const std::shared_ptr<FeedReader> feed_;
  std::optional<uint64_t> number_;  // In the feed.
  std::shared_ptr<Upstream> self_;  // Until gRPC is done.
  v1::GenerateResponse own_piece_;
  v1::GenerateResponse fed_piece_;

  absl::Mutex mu_;
  bool feed_ended_ ABSL_GUARDED_BY(mu_) = false;
  std::deque<std::string> fed_ ABSL_GUARDED_BY(mu_);
  int fed_taken_ ABSL_GUARDED_BY(mu_) = 0;
  std::optional<int> fed_in_all_ ABSL_GUARDED_BY(mu_);  // Known with the first of its own pieces.
  Own own_ ABSL_GUARDED_BY(mu_) = Own::kReading;
  bool reader_busy_ ABSL_GUARDED_BY(mu_) = false;  // For good, once it has been told of the end.
  bool wanted_ ABSL_GUARDED_BY(mu_) = true;
  bool lost_a_piece_ ABSL_GUARDED_BY(mu_) = false;
  std::optional<grpc::Status> status_ ABSL_GUARDED_BY(mu_);
};

}  // namespace parley
