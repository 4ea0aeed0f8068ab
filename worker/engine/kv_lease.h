#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "worker/engine/offloader.h"
#include "worker/engine/prefix_cache.h"

namespace parley {

// The KV of one running sequence: pinned full pages of the cache, then pages of its own. It writes
// only to its own, and shares each as soon as it is full. Destroying it frees what is not kept.
class KvLease {
 public:
  // The device pages that a lease of `match` would take from those available, for `num_tokens`.
  static int PagesNeeded(const CacheMatch& match, int num_tokens);

  // Pins the match. `cache` and `keys` must outlive the lease.
  KvLease(PrefixCache& cache, const PageKeys& keys, CacheMatch match);
  KvLease(const KvLease&) = delete;
  KvLease& operator=(const KvLease&) = delete;
  ~KvLease();

  enum class Readiness { kReady, kLoading, kLost };
  // Brings the matched pages to the device. Call it until they are ready, before any call below.
  Readiness Restore(Offloader& offloader);
  bool ready() const { return ready_; }

  // How many more device pages it needs to hold `num_tokens`. Valid at any time.
  int PagesOwed(int num_tokens) const;

  // Takes pages for up to `num_tokens`, and returns how many positions it has room for.
  int Grow(int num_tokens);
  const std::vector<int32_t>& pages() const { return pages_; }

  // What the first step must copy, if the match ended inside a page. Call it after Grow.
  PageCopy FirstCopy() const { return {partial_->slots[kDevice], pages_[shared_.size()]}; }
  bool NeedsCopy(int first_position) const {
    return partial_ != nullptr && first_position == matched_tokens_;
  }

  // Notes that a step has written the KV of every position before `num_tokens`.
  void Advance(int num_tokens);

  // Copies its full pages to host memory, for as long as the offloader wants them.
  void SaveAhead(Offloader& offloader);

  // Leaves all that was computed in the cache, claimed by `owner`. The last call.
  void KeepFor(const std::string& owner);

 private:
  CacheNode* tip() const { return shared_.empty() ? scope_ : shared_.back(); }
  void PublishNextPage();
  void ReleasePartial();

  PrefixCache& cache_;
  const PageKeys& keys_;
  const int matched_tokens_;
  CacheNode* const scope_;
  std::vector<CacheNode*> shared_;
  CacheNode* partial_;          // Pinned until its copy is made.
  std::vector<int32_t> pages_;  // The page table: those of `shared_`, then its own.
  int computed_tokens_;
  size_t offered_pages_ = 0;  // Of `shared_`, by SaveAhead.
  bool ready_ = false;
};

}  // namespace parley
