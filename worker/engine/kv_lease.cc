#include "worker/engine/kv_lease.h"

#include <algorithm>
#include <utility>

#include "kernels/numeric.h"

namespace parley {
namespace {

// Applies `test` to the matched nodes, and counts those that pass.
template <typename Test>
int CountNodes(const std::vector<CacheNode*>& full, CacheNode* partial, Test test) {
  return std::count_if(full.begin(), full.end(), test) + (partial != nullptr && test(partial));
}

}  // namespace

int KvLease::PagesNeeded(const CacheMatch& match, int num_tokens) {
  const int own = CeilDiv(num_tokens, kPageTokens) - static_cast<int>(match.pages.size());
  return own + CountNodes(match.pages, match.partial, [](const CacheNode* node) {
           return node->In(kDevice) ? node->pins == 0 : !node->loading;
         });
}

KvLease::KvLease(PrefixCache& cache, const PageKeys& keys, CacheMatch match)
    : cache_(cache),
      keys_(keys),
      matched_tokens_(match.num_tokens()),
      scope_(cache.PinScope(keys.context())),
      shared_(std::move(match.pages)),
      partial_(match.partial),
      computed_tokens_(static_cast<int>(shared_.size()) * kPageTokens) {
  for (CacheNode* node : shared_) cache_.Pin(node);
  if (partial_ != nullptr) cache_.Pin(partial_);
}

KvLease::~KvLease() {
  ReleasePartial();
  for (size_t i = shared_.size(); i < pages_.size(); ++i) cache_.FreePage(pages_[i]);
  for (auto node = shared_.rbegin(); node != shared_.rend(); ++node) cache_.Unpin(*node);
  cache_.Unpin(scope_);
}

KvLease::Readiness KvLease::Restore(Offloader& offloader) {
  if (CountNodes(shared_, partial_, [](const CacheNode* node) { return !node->HasCopy(); }) > 0) {
    return Readiness::kLost;
  }
  const int missing = CountNodes(shared_, partial_, [&](CacheNode* node) {
    if (!node->In(kDevice) && !node->loading) offloader.StartLoad(node);
    return !node->In(kDevice);
  });
  if (missing > 0) return Readiness::kLoading;
  for (const CacheNode* node : shared_) pages_.push_back(node->slots[kDevice]);
  ready_ = true;
  return Readiness::kReady;
}

int KvLease::PagesOwed(int num_tokens) const {
  const int total = CeilDiv(num_tokens, kPageTokens);
  if (ready_) return std::max(0, total - static_cast<int>(pages_.size()));
  return total - static_cast<int>(shared_.size()) +
         CountNodes(shared_, partial_,
                    [](const CacheNode* node) { return !node->In(kDevice) && !node->loading; });
}

int KvLease::Grow(int num_tokens) {
  while (pages_.size() * kPageTokens < num_tokens) {
    const int32_t page = cache_.TakePage();
    if (page == kNoSlot) break;
    pages_.push_back(page);
  }
  return static_cast<int>(pages_.size()) * kPageTokens;
}

void KvLease::Advance(int num_tokens) {
  ReleasePartial();
  computed_tokens_ = num_tokens;
  while ((shared_.size() + 1) * kPageTokens <= computed_tokens_) PublishNextPage();
}

void KvLease::SaveAhead(Offloader& offloader) {
  while (offered_pages_ < shared_.size() && offloader.WantsRunningPages()) {
    offloader.StartSave(shared_[offered_pages_++]);
  }
}

void KvLease::KeepFor(const std::string& owner) {
  ReleasePartial();
  const int in_last_page = computed_tokens_ % kPageTokens;
  if (in_last_page > 0) PublishNextPage();
  cache_.Claim(tip(), owner, in_last_page > 0 ? in_last_page : kPageTokens);
}

void KvLease::PublishNextPage() {
  int32_t& page = pages_[shared_.size()];
  const int begin = static_cast<int>(shared_.size()) * kPageTokens;
  shared_.push_back(cache_.Publish(tip(), keys_.Key(begin, computed_tokens_), page));
  page = shared_.back()->slots[kDevice];
}

void KvLease::ReleasePartial() {
  if (partial_ != nullptr) cache_.Unpin(std::exchange(partial_, nullptr));
}

}  // namespace parley
