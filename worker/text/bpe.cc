#include "worker/text/bpe.h"

#include <algorithm>
#include <functional>
#include <queue>

#include "common/status.h"
#include "common/unicode.h"

namespace parley {
namespace {

constexpr std::string_view kSpace = "▁";

uint64_t Pack(uint32_t high, uint32_t low) { return uint64_t{high} << 32 | low; }

// Gives a word's possible merges by rank, and then by place. A heap as large as a long word misses
// the cache at every level, so there each later rank's places wait in a list of their own.
class MergeQueue {
 public:
  explicit MergeQueue(size_t symbols) : rank_(symbols < kLongWord ? INT64_MAX : -1) {}

  void Push(uint32_t rank, uint32_t place) {
    if (rank <= rank_) return heap_.push(Pack(rank, place));
    std::vector<uint32_t>& places = later_[rank];
    if (places.empty()) later_ranks_.push(rank);
    places.push_back(place);
  }

  // The rank and the place, packed.
  std::optional<uint64_t> Pop() {
    if (next_ == places_.size() && heap_.empty()) {
      if (later_ranks_.empty()) return std::nullopt;
      rank_ = later_ranks_.top();
      later_ranks_.pop();
      places_ = std::move(later_.extract(static_cast<uint32_t>(rank_)).mapped());
      if (!std::ranges::is_sorted(places_)) std::ranges::stable_sort(places_);
      next_ = 0;
    }
    if (next_ < places_.size() && (heap_.empty() || Pack(rank_, places_[next_]) < heap_.top())) {
      return Pack(rank_, places_[next_++]);
    }
    const uint64_t least = heap_.top();
    heap_.pop();
    return least;
  }

 private:
  static constexpr size_t kLongWord = 1 << 14;
  template <typename T>
  using MinHeap = std::priority_queue<T, std::vector<T>, std::greater<>>;

  int64_t rank_;  // Of `places_`. Whatever is pushed with no later rank goes to the heap.
  std::vector<uint32_t> places_;
  size_t next_ = 0;
  MinHeap<uint64_t> heap_;
  MinHeap<uint32_t> later_ranks_;
  absl::flat_hash_map<uint32_t, std::vector<uint32_t>> later_;
};

}  // namespace

Bpe::Bpe(const Vocabulary& vocabulary, const BpeOptions& options, size_t merge_count)
    : vocabulary_(vocabulary),
      options_(options),
      size_(vocabulary.size()),
      space_id_(Find(kSpace).value_or(-1)) {
  merges_.reserve(merge_count);
  for (int byte = 0; byte < 256; ++byte) {
    const std::string symbol = options.byte_level ? SpellByte(byte) : std::string(1, byte);
    byte_ids_[byte] = Find(symbol).value_or(-1);
    fallback_ids_[byte] = options.byte_fallback ? Find(FallbackToken(byte)).value_or(-1) : -1;
  }
  if (!options.ignore_merges) return;
  whole_words_.reserve(size_);
  for (int32_t id = 0; id < size_; ++id) {
    auto word = options.byte_level ? ReadSpelledBytes(vocabulary[id]) : std::string(vocabulary[id]);
    if (word) whole_words_.emplace(*std::move(word), id);
  }
}

absl::Status Bpe::AddMerge(std::string_view left, std::string_view right, std::string& identity) {
  const auto left_id = Find(left), right_id = Find(right);
  const auto id = Find(std::string(left).append(right));
  if (left.empty() || right.empty() || !left_id || !right_id || !id) {
    return InvalidArgument("the merge of \"%s\" and \"%s\" needs a token that the vocabulary lacks",
                           left, right);
  }
  const uint64_t pair = Pack(*left_id, *right_id);
  merges_[pair] = {next_rank_++, *id};
  identity.append(reinterpret_cast<const char*>(&pair), sizeof pair);
  if (right.starts_with(kSpace)) joins_space_[static_cast<uint8_t>(left.back())] = true;
  return absl::OkStatus();
}

std::optional<int32_t> Bpe::Find(std::string_view token) const {
  const std::optional<int32_t> id = vocabulary_.Find(token);
  return id && *id < size_ ? id : std::nullopt;
}

Bpe::Merge Bpe::FindMerge(int32_t left, int32_t right) const {
  const auto found = merges_.find(Pack(left, right));
  return found == merges_.end() ? kNoMerge : found->second;
}

void Bpe::AppendSymbols(std::string_view word, std::vector<int32_t>& ids) const {
  bool after_unknown = false;
  const auto has_fallback = [&](uint8_t byte) { return fallback_ids_[byte] >= 0; };
  for (size_t begin = 0, end = 0; begin < word.size(); begin = end) {
    end = options_.byte_level ? begin + 1 : NextCharacter(word, begin);
    const std::string_view symbol = word.substr(begin, end - begin);
    const int32_t id =
        symbol.size() == 1 ? byte_ids_[static_cast<uint8_t>(symbol[0])] : Find(symbol).value_or(-1);
    const bool known = id >= 0 || std::all_of(symbol.begin(), symbol.end(), has_fallback);
    if (id >= 0) {
      ids.push_back(id);
    } else if (known) {
      for (const uint8_t byte : symbol) ids.push_back(fallback_ids_[byte]);
    } else if (options_.unknown_id && !(after_unknown && options_.fuse_unknown)) {
      ids.push_back(*options_.unknown_id);
    }
    after_unknown = !known;
  }
}

bool Bpe::NeverJoins(int32_t left, int32_t right) const {
  return right == space_id_ && !vocabulary_[left].empty() &&
         !joins_space_[static_cast<uint8_t>(vocabulary_[left].back())];
}

size_t Bpe::MergeByScanning(std::span<int32_t> symbols) const {
  Merge merges[kShortWord];  // merges[i] joins symbols i and i + 1.
  size_t count = symbols.size();
  for (size_t i = 0; i + 1 < count; ++i) merges[i] = FindMerge(symbols[i], symbols[i + 1]);
  for (; count > 1; --count) {
    size_t best = 0;
    for (size_t i = 1; i + 1 < count; ++i) {
      if (merges[i].rank < merges[best].rank) best = i;
    }
    if (merges[best].id < 0) break;
    symbols[best] = merges[best].id;
    for (size_t i = best + 1; i + 1 < count; ++i) symbols[i] = symbols[i + 1];
    for (size_t i = best + 1; i + 2 < count; ++i) merges[i] = merges[i + 1];
    if (best > 0) merges[best - 1] = FindMerge(symbols[best - 1], symbols[best]);
    if (best + 2 < count) merges[best] = FindMerge(symbols[best], symbols[best + 1]);
  }
  return count;
}

size_t Bpe::MergeByHeap(std::span<int32_t> symbols) const {
  struct Link {
    int32_t previous, next;
    Merge merge;  // With the next symbol.
  };
  const int32_t count = symbols.size();
  std::vector<Link> links(count);
  MergeQueue queue(symbols.size());
  const auto offer = [&](int32_t at) {
    Link& link = links[at];
    link.merge = link.next < count ? FindMerge(symbols[at], symbols[link.next]) : kNoMerge;
    if (link.merge.id >= 0) queue.Push(link.merge.rank, at);
  };
  for (int32_t at = 0; at < count; ++at) {
    links[at] = {at - 1, at + 1};
    offer(at);
  }
  while (const std::optional<uint64_t> next = queue.Pop()) {
    const auto at = static_cast<int32_t>(*next);
    Link& link = links[at];
    if (link.merge.rank != *next >> 32) continue;  // Outdated.
    symbols[at] = link.merge.id;
    links[link.next].merge = kNoMerge;
    link.next = links[link.next].next;
    if (link.next < count) links[link.next].previous = at;
    offer(at);
    if (link.previous >= 0) offer(link.previous);
  }
  size_t kept = 0;
  for (int32_t at = 0; at < count; at = links[at].next) symbols[kept++] = symbols[at];
  return kept;
}

void Bpe::Encode(std::string_view word, std::vector<int32_t>& ids) const {
  if (options_.ignore_merges) {
    if (const auto found = whole_words_.find(absl::string_view(word.data(), word.size()));
        found != whole_words_.end()) {
      ids.push_back(found->second);
      return;
    }
  }
  size_t kept = ids.size();
  AppendSymbols(word, ids);
  for (size_t begin = kept, end = 0; begin < ids.size(); begin = end) {
    end = begin + 1;
    while (end < ids.size() && !NeverJoins(ids[end - 1], ids[end])) ++end;
    const std::span<int32_t> part(ids.data() + begin, end - begin);
    const size_t count = part.size() <= kShortWord ? MergeByScanning(part) : MergeByHeap(part);
    for (const int32_t id : part.first(count)) ids[kept++] = id;
  }
  ids.resize(kept);
}

}  // namespace parley
