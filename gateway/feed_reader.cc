#include "gateway/feed_reader.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/feed_headers.h"
#include "common/rpc_channel.h"

namespace parley {

std::shared_ptr<FeedReader> FeedReader::Open(const std::shared_ptr<grpc::ChannelInterface>& channel,
                                             const std::string& gateway_secret) {
  auto reader = std::make_shared<FeedReader>();
  reader->self_ = reader;
  AddBearerToken(reader->context_, gateway_secret);
  feed::v1::Feed::Stub(channel).async()->OpenFeed(&reader->context_, &reader->request_,
                                                  reader.get());
  reader->StartRead(&reader->batch_);
  reader->StartCall();
  return reader;
}

bool FeedReader::ended() const {
  const absl::MutexLock lock(&mu_);
  return ended_;
}

std::optional<uint64_t> FeedReader::Join(grpc::ClientContext& call,
                                         std::shared_ptr<Listener> listener) {
  const absl::MutexLock lock(&mu_);
  if (id_.empty() || ended_) return std::nullopt;
  listeners_[++calls_] = std::move(listener);
  call.AddMetadata(kFeedHeader, absl::StrCat(id_, ":", calls_));
  return calls_;
}

void FeedReader::Leave(uint64_t call) {
  const absl::MutexLock lock(&mu_);
  listeners_.erase(call);
}

void FeedReader::OnReadDone(bool ok) {
  if (!ok) return;
  std::vector<std::shared_ptr<Listener>> kept;
  {
    const absl::MutexLock lock(&mu_);
    if (id_.empty()) id_ = batch_.feed_id();
    for (int i = 0; i < std::min(batch_.calls_size(), batch_.pieces_size()); ++i) {
      const auto found = listeners_.find(batch_.calls(i));
      if (found == listeners_.end()) continue;
      found->second->Keep(std::move(*batch_.mutable_pieces(i)));
      kept.push_back(found->second);
    }
  }
  // Writing to clients is the slow part, so another thread may take the next batch meanwhile.
  StartRead(&batch_);
  for (const std::shared_ptr<Listener>& listener : kept) listener->OnKept();
}

void FeedReader::OnDone(const grpc::Status& /*status*/) {
  const std::shared_ptr<FeedReader> self = std::move(self_);
  absl::ReleasableMutexLock lock(&mu_);
  ended_ = true;
  const auto listeners = std::exchange(listeners_, {});
  lock.Release();
  for (const auto& [call, listener] : listeners) listener->OnFeedEnd();
}

}  // namespace parley
