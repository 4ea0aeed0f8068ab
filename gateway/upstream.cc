#include "gateway/upstream.h"

#include <utility>

#include "absl/strings/numbers.h"
#include "common/feed_headers.h"

namespace parley {

void Upstream::Start(v1::Inference::Stub& stub, const v1::GenerateRequest& request) {
  self_ = shared_from_this();
  if (feed_ != nullptr) number_ = feed_->Join(context_, self_);
  stub.async()->GenerateStream(&context_, &request, this);
  AddHold();  // Reads also start from the reader's threads.
  StartRead(&own_piece_);
  StartCall();
}

void Upstream::Next(bool wanted) {
  absl::ReleasableMutexLock lock(&mu_);
  reader_busy_ = false;
  wanted_ &= wanted;
  if (own_ != Own::kHandedOn) return Advance(lock);
  own_ = Own::kReading;
  lock.Release();
  StartRead(&own_piece_);
}

void Upstream::OnReadDone(bool ok) {
  absl::ReleasableMutexLock lock(&mu_);
  own_ = ok ? Own::kWaiting : Own::kEnded;
  if (!ok) {
    lock.Release();
    return RemoveHold();
  }
  if (!fed_in_all_) fed_in_all_ = FedPieces();
  Advance(lock);
}

int Upstream::FedPieces() const {
  const auto& metadata = context_.GetServerInitialMetadata();
  const auto found = metadata.find(kFedHeader);
  int count = 0;
  const bool told = found != metadata.end() &&
                    absl::SimpleAtoi({found->second.data(), found->second.size()}, &count);
  return told ? count : 0;
}

void Upstream::OnDone(const grpc::Status& status) {
  const std::shared_ptr<Upstream> self = std::move(self_);
  absl::ReleasableMutexLock lock(&mu_);
  status_ = lost_a_piece_ ? grpc::Status(grpc::UNAVAILABLE, "its feed of tokens broke") : status;
  Advance(lock);
}

void Upstream::Keep(std::string piece) {
  const absl::MutexLock lock(&mu_);
  fed_.push_back(std::move(piece));
}

void Upstream::OnKept() {
  absl::ReleasableMutexLock lock(&mu_);
  Advance(lock);
}

void Upstream::OnFeedEnd() {
  absl::ReleasableMutexLock lock(&mu_);
  feed_ended_ = true;
  Advance(lock);
}

void Upstream::Advance(absl::ReleasableMutexLock& lock) {
  if (reader_busy_) return;
  if (wanted_ && !fed_.empty()) {
    if (fed_piece_.ParseFromString(fed_.front())) {
      fed_.pop_front();
      ++fed_taken_;
      reader_busy_ = true;
      lock.Release();
      return reader_.OnPiece(fed_piece_);
    }
    lost_a_piece_ = true;
    wanted_ = false;
  }
  if (status_) {
    reader_busy_ = true;
    lock.Release();
    if (number_) feed_->Leave(*number_);
    return reader_.OnUpstreamEnd(*status_);
  }
  if (own_ != Own::kWaiting) return;
  if (wanted_ && fed_taken_ >= *fed_in_all_) {
    own_ = Own::kHandedOn;
    reader_busy_ = true;
    lock.Release();
    return reader_.OnPiece(own_piece_);
  }
  if (wanted_ && number_ && !feed_ended_) return;  // The pieces before it are on their way.
  lost_a_piece_ |= wanted_;
  wanted_ = false;
  own_ = Own::kEnded;
  lock.Release();
  context_.TryCancel();
  RemoveHold();
}

}  // namespace parley
