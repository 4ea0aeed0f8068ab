#include "worker/feed/feed_service.h"

#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "common/feed_headers.h"
#include "common/random_id.h"
#include "common/rpc_status.h"
#include "common/screening_handler.h"
#include "common/served_call.h"

namespace parley {
namespace {

// A feed cannot hold one reply back, so this is what a client that stops reading can leave in the
// gateway. It is several thousand plain tokens.
constexpr size_t kMostBytesOfOneCall = 64 << 10;
// Well within the smallest --max-message-mib, with the call's number and the tags of each piece.
constexpr size_t kMostBatchBytes = 512 << 10;
constexpr size_t kFramingBytes = 16;
constexpr int64_t kMostRequestBytes = 1 << 10;  // It has no fields.

}  // namespace

// Pieces that come during a write make up the next batch, so none waits for company.
class FeedWriter final : public grpc::ServerWriteReactor<feed::v1::Batch> {
 public:
  FeedWriter(FeedService& service, std::string id) : service_(service), id_(std::move(id)) {}

  void Start() {
    written_.set_feed_id(id_);
    StartWrite(&written_);
  }

  bool Add(uint64_t call, const std::string& piece) {
    absl::ReleasableMutexLock lock(&mu_);
    if (closed_ || waiting_bytes_ > kMostBatchBytes) return false;
    waiting_.add_calls(call);
    waiting_.add_pieces(piece);
    waiting_bytes_ += piece.size() + kFramingBytes;
    if (!writing_) Continue(lock);
    return true;
  }

 private:
  void OnWriteDone(bool ok) override {
    absl::ReleasableMutexLock lock(&mu_);
    closed_ |= !ok;
    Continue(lock);
  }

  void OnCancel() override {
    absl::ReleasableMutexLock lock(&mu_);
    closed_ = true;
    if (!writing_) Continue(lock);
  }

  void OnDone() override {
    std::shared_ptr<FeedWriter> self;  // May be the last owner, so it outlasts the lock.
    const absl::MutexLock lock(&service_.mu_);
    self = std::move(service_.open_.extract(id_).mapped());
  }

  // With no write under way. Releases the lock before it calls gRPC.
  void Continue(absl::ReleasableMutexLock& lock) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    const bool ends = closed_;
    writing_ = ends || !waiting_.calls().empty();
    if (!writing_) return;
    written_.Clear();
    written_.Swap(&waiting_);
    waiting_bytes_ = 0;
    lock.Release();
    ends ? Finish(grpc::Status::CANCELLED) : StartWrite(&written_);
  }

  FeedService& service_;
  const std::string id_;
  feed::v1::Batch written_;

  absl::Mutex mu_;
  feed::v1::Batch waiting_ ABSL_GUARDED_BY(mu_);
  size_t waiting_bytes_ ABSL_GUARDED_BY(mu_) = 0;
  bool writing_ ABSL_GUARDED_BY(mu_) = true;  // Or finishing.
  bool closed_ ABSL_GUARDED_BY(mu_) = false;
};

FeedService::FeedService(const Guard& guard) : guard_(guard) {
  MarkMethodCallback(0, NewScreeningHandler(this, &FeedService::OpenFeed, kMostRequestBytes));
}

grpc::ServerWriteReactor<feed::v1::Batch>* FeedService::OpenFeed(
    grpc::CallbackServerContext* context, const feed::v1::OpenFeedRequest* request) {
  if (ServedCall call(guard_, *context, NamesOf(*request)); !call.verdict().ok()) {
    call.End(call.verdict());
    return new Refusal<grpc::ServerWriteReactor<feed::v1::Batch>>(ToGrpc(context, call.verdict()));
  }
  const std::string id = RandomId();
  const auto writer = std::make_shared<FeedWriter>(*this, id);
  {
    const absl::MutexLock lock(&mu_);
    open_[id] = writer;
  }
  writer->Start();
  return writer.get();
}

std::shared_ptr<FeedWriter> FeedService::Find(const std::string& id) const {
  const absl::MutexLock lock(&mu_);
  const auto found = open_.find(id);
  return found == open_.end() ? nullptr : found->second;
}

FeedInlet::FeedInlet(const FeedService& feeds, grpc::CallbackServerContext& call) : call_(call) {
  const auto header = call.client_metadata().find(kFeedHeader);
  if (header == call.client_metadata().end()) return;
  const std::pair<std::string, std::string> parts =
      absl::StrSplit(absl::string_view(header->second.data(), header->second.size()), ':');
  if (absl::SimpleAtoi(parts.second, &number_)) feed_ = feeds.Find(parts.first);
}

bool FeedInlet::Offer(const v1::GenerateResponse& piece) {
  if (feed_ == nullptr) return false;
  if (piece.finish_reason() == v1::FINISH_REASON_UNSPECIFIED) {
    const std::string bytes = piece.SerializeAsString();
    fed_bytes_ += bytes.size();
    if (fed_bytes_ <= kMostBytesOfOneCall && feed_->Add(number_, bytes)) {
      ++fed_pieces_;
      return true;
    }
  }
  feed_ = nullptr;
  if (fed_pieces_ > 0) call_.AddInitialMetadata(kFedHeader, std::to_string(fed_pieces_));
  return false;
}

}  // namespace parley
