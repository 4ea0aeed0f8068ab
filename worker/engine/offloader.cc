#include "worker/engine/offloader.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"
#include "common/log.h"
#include "common/status.h"
#include "kernels/host.h"
#include "kernels/numeric.h"

namespace parley {
namespace {

// Pages on their way to the disk at once, and from it. Few, so that a read waits behind little.
constexpr int kDiskQueuePages = 4;
constexpr absl::Duration kPauseAfterWriteError = absl::Seconds(10);
// Keeps the books of a huge budget of tiny pages small.
constexpr int64_t kMaxSlots = 1 << 22;

// A copy's pages can be used when its whole batch has ended, so a long copy is cut into short ones.
constexpr int64_t kBatchBytes = int64_t{64} << 20;

constexpr TransferDirection kDirections[] = {TransferDirection::kToDevice,
                                             TransferDirection::kToHost};

// What a few steps can use up, between prompts and sequences that enter a new page.
int MarginPages(const StepLimits& limits) {
  const int prompt_pages = 4 * CeilDiv(limits.rows, kPageTokens);
  return prompt_pages + std::min(limits.chunks / 4, 128);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Offloader>> Offloader::Create(Backend& backend, PrefixCache& cache,
                                                             const MemoryPlan& plan,
                                                             const TierOptions& options) {
  const DeviceInfo device = backend.Info();
  // On a CPU, a larger pool does the same job with no copies.
  const int64_t host_bytes =
      options.host_bytes.value_or(device.type == "cpu" ? 0 : int64_t{DefaultKvHostMib(1)} << 20);
  if (host_bytes < 0 || (host_bytes > 0 && host_bytes < device.page_bytes)) {
    return InvalidArgument("the host budget for KV is %d bytes; it must be 0 or hold a page of %d",
                           host_bytes, device.page_bytes);
  }
  const bool has_disk = !options.disk_folder.empty();
  // Pages reach the disk through host memory.
  const int host_slots = std::clamp<int64_t>(host_bytes / device.page_bytes,
                                             has_disk ? kDiskQueuePages : 0, kMaxSlots);
  std::unique_ptr<Offloader> offloader(new Offloader(backend, cache, plan, host_slots));
  if (has_disk) RETURN_IF_ERROR(offloader->OpenDisk(options));
  // A small pool fills sooner than memory can be pinned.
  for (offloader->GrowHost(); offloader->host_.busy(); offloader->GrowHost()) {
    absl::SleepFor(absl::Milliseconds(1));
  }
  return offloader;
}

Offloader::Offloader(Backend& backend, PrefixCache& cache, const MemoryPlan& plan, int host_slots)
    : backend_(backend),
      cache_(cache),
      page_bytes_(backend.Info().page_bytes),
      margin_pages_(MarginPages(plan.limits)),
      host_slots_(host_slots),
      batch_pages_(std::max<int64_t>(1, kBatchBytes / page_bytes_)),
      host_(backend, cache.pool(kHost), host_slots) {}

absl::Status Offloader::OpenDisk(const TierOptions& options) {
  ASSIGN_OR_RETURN(folder_, BlockFolder::Create(options.disk_folder, options.fingerprint));
  if (const int64_t remote_bytes = backend_.Info().remote_page_bytes; remote_bytes > 0) {
    whole_page_.resize(page_bytes_ + remote_bytes);
  }
  const int64_t block_bytes =
      std::max(page_bytes_, std::ssize(whole_page_)) + folder_->overhead_bytes();
  if (options.disk_bytes < block_bytes) {
    return InvalidArgument("the disk budget for KV is %d bytes, but one block takes %d",
                           options.disk_bytes, block_bytes);
  }
  ASSIGN_OR_RETURN(read_memory_, backend_.AllocateHost(kDiskQueuePages * page_bytes_));
  for (int i = 0; i < kDiskQueuePages; ++i) {
    free_read_buffers_.push_back(read_memory_.get() + i * page_bytes_);
  }
  SlotPool& disk = cache_.pool(kDisk);
  disk.Grow(std::min(options.disk_bytes / block_bytes, kMaxSlots));
  block_ids_.resize(disk.capacity);
  disk.on_free = [this](int32_t slot) {
    disk_thread_.Run([this, id = block_ids_[slot]] { return folder_->Remove(id); },
                     [](const absl::Status& status) {
                       if (!status.ok()) Log(Severity::kError, "%s", status.message());
                     });
  };
  return absl::OkStatus();
}

absl::Status Offloader::WriteBlock(int64_t id, std::span<const std::byte> page) {
  if (whole_page_.empty()) return folder_->Write(id, page);
  std::ranges::copy(page, whole_page_.begin());
  RETURN_IF_ERROR(
      backend_.ReadRemoteParts(page.data(), std::span(whole_page_).subspan(page_bytes_)));
  return folder_->Write(id, whole_page_);
}

absl::Status Offloader::ReadBlock(int64_t id, std::span<std::byte> page) {
  if (whole_page_.empty()) return folder_->Read(id, page);
  RETURN_IF_ERROR(folder_->Read(id, whole_page_));
  std::copy_n(whole_page_.begin(), page_bytes_, page.begin());
  return backend_.WriteRemoteParts(page.data(), std::span(whole_page_).subspan(page_bytes_));
}

Offloader::~Offloader() {
  cache_.pool(kDisk).on_free = nullptr;
  for (const TransferDirection direction : kDirections) {
    while (!lane(direction).moves.empty()) {
      const absl::StatusOr<int64_t> finished = backend_.FinishedTransfers(direction);
      if (!finished.ok() || *finished >= lane(direction).batches) break;
      absl::SleepFor(absl::Milliseconds(1));
    }
  }
}

bool Offloader::busy() const {
  return !lanes_[0].moves.empty() || !lanes_[1].moves.empty() || host_.busy() ||
         disk_thread_.busy();
}

void Offloader::StartLoad(CacheNode* node) {
  const Tier source = node->In(kHost) ? kHost : kDisk;
  if (source == kDisk && free_read_buffers_.empty()) return;
  const int32_t page = cache_.TakePage();
  if (page == kNoSlot) return;
  node->loading = true;
  cache_.BeginRead(node, source);
  if (source == kDisk) return ReadFromDisk(node, page);
  lane(TransferDirection::kToDevice)
      .moves.push_back({node, kHost, page, host_.Address(node->slots[kHost])});
}

void Offloader::ReadFromDisk(CacheNode* node, int32_t page) {
  std::byte* buffer = free_read_buffers_.back();
  free_read_buffers_.pop_back();
  disk_thread_.Run(
      [this, buffer, id = block_ids_[node->slots[kDisk]]] {
        return ReadBlock(id, std::span(buffer, page_bytes_));
      },
      [this, node, page, buffer](const absl::Status& status) {
        if (status.ok()) {
          lane(TransferDirection::kToDevice).moves.push_back({node, kDisk, page, buffer});
          return;
        }
        Log(Severity::kWarning, "recomputing a KV block: %s", status.message());
        free_read_buffers_.push_back(buffer);
        cache_.FreePage(page);
        node->loading = false;
        cache_.DropCopy(node, kDisk);
        cache_.EndRead(node, kDisk);
      });
}

absl::Status Offloader::Collect() {
  disk_thread_.Collect();
  for (const TransferDirection direction : kDirections) {
    std::deque<Move>& moves = lane(direction).moves;
    if (moves.empty()) continue;
    ASSIGN_OR_RETURN(const int64_t finished, backend_.FinishedTransfers(direction));
    for (; !moves.empty() && moves[0].batch > 0 && moves[0].batch <= finished; moves.pop_front()) {
      FinishMove(moves[0]);
    }
  }
  return absl::OkStatus();
}

void Offloader::FinishMove(const Move& move) {
  if (move.source != kDevice) move.node->loading = false;
  if (move.source == kDisk) free_read_buffers_.push_back(move.host);
  cache_.AddCopy(move.node, move.source == kDevice ? kHost : kDevice, move.target_slot);
  cache_.EndRead(move.node, move.source);
}

void Offloader::GrowHost() {
  // A server whose pool never fills pins no memory. In one that does, every page may soon need
  // room.
  const SlotPool& device = cache_.pool(kDevice);
  const int spare = static_cast<int>(device.free.size());
  const bool filling = spare < std::max(device.capacity / 2, 2 * margin_pages_);
  host_.KeepFree(spare < 4 * margin_pages_ && filling ? 2 * margin_pages_ : 0,
                 filling ? device.used() : 0);
}

absl::Status Offloader::Dispatch() {
  if (host_slots_ == 0) return absl::OkStatus();
  GrowHost();
  // Eviction never deletes the nodes in this loop or SaveToDisk's: each keeps the copy it is read
  // from, and the claim of an evicted child passes to it.
  for (CacheNode* node : Unsaved(kDevice, 0)) StartSave(node);
  if (folder_ != nullptr) SaveToDisk();
  for (const TransferDirection direction : kDirections) RETURN_IF_ERROR(StartMoves(direction));
  return absl::OkStatus();
}

absl::Status Offloader::StartMoves(TransferDirection direction) {
  auto& [moves, batches] = lane(direction);
  if (moves.empty() || moves.back().batch > 0) return absl::OkStatus();
  // The back end's count may not start at zero.
  if (batches == 0) {
    ASSIGN_OR_RETURN(batches, backend_.FinishedTransfers(direction));
  }
  std::vector<PageTransfer> pages;
  for (Move& move : moves) {
    if (move.batch > 0) continue;
    move.batch = batches + 1;
    const int32_t page = move.source == kDevice ? move.node->slots[kDevice] : move.target_slot;
    pages.push_back({page, move.host});
    if (pages.size() < batch_pages_ && &move != &moves.back()) continue;
    RETURN_IF_ERROR(backend_.StartTransfer(direction, pages));
    ++batches;
    pages.clear();
  }
  return absl::OkStatus();
}

std::vector<CacheNode*> Offloader::Unsaved(Tier tier, int spare_slots) const {
  const SlotPool& pool = cache_.pool(tier);
  int ready = spare_slots + static_cast<int>(pool.free.size()) + pool.idle_being_read;
  std::vector<CacheNode*> unsaved;
  for (const auto& [last_used, node] : pool.idle) {
    if (ready++ >= margin_pages_) break;
    const bool saved = node->In(kDisk) || (tier == kDevice && node->In(kHost));
    if (!saved) unsaved.push_back(node);
  }
  return unsaved;
}

bool Offloader::WantsRunningPages() const {
  const SlotPool& host = cache_.pool(kHost);
  const int held = host.capacity - host.available();  // By running sequences, or copies to come.
  return host.capacity > margin_pages_ && held < host.capacity / 2 &&
         cache_.pool(kDevice).available() + held < margin_pages_;
}

void Offloader::StartSave(CacheNode* node) {
  if (node->In(kHost) || node->In(kDisk) || node->readers[kDevice] > 0) return;
  const int32_t slot = TakeHostSlot(*node);
  if (slot == kNoSlot) return;
  cache_.BeginRead(node, kDevice);
  lane(TransferDirection::kToHost).moves.push_back({node, kDevice, slot, host_.Address(slot)});
}

int32_t Offloader::TakeHostSlot(const CacheNode& node) {
  SlotPool& host = cache_.pool(kHost);
  CacheNode* victim = host.Coldest();
  if (host.free.empty() && victim != nullptr) {
    // A small host tier is only the way to the disk. A large one does not let a slow disk stop it.
    const bool awaits_disk = host.capacity <= margin_pages_ && DiskAccepts(*victim);
    const bool colder = node.pins > 0 || victim->last_used < node.last_used;
    if (victim->In(kDisk) || (!awaits_disk && colder)) cache_.DropCopy(victim, kHost);
  }
  return host.TakeFree();
}

bool Offloader::DiskAccepts(const CacheNode& node) const {
  // A partial page's unused slots hold leftovers of other contexts, which a purge could not reach.
  if (folder_ == nullptr || node.num_tokens < kPageTokens) return false;
  if (absl::Now() < no_writes_until_) return false;
  const SlotPool& disk = cache_.pool(kDisk);
  const CacheNode* victim = disk.Coldest();
  return !disk.free.empty() || (victim != nullptr && victim->last_used < node.last_used);
}

void Offloader::SaveToDisk() {
  SlotPool& disk = cache_.pool(kDisk);
  for (CacheNode* node : Unsaved(kHost, host_.ungrown())) {
    if (writes_in_flight_ == kDiskQueuePages) return;
    if (!DiskAccepts(*node)) continue;
    if (disk.free.empty()) cache_.DropCopy(disk.Coldest(), kDisk);
    const int32_t slot = disk.TakeFree();
    const int64_t id = block_ids_[slot] = next_block_id_++;
    ++writes_in_flight_;
    cache_.BeginRead(node, kHost);
    const std::span<const std::byte> page(host_.Address(node->slots[kHost]), page_bytes_);
    disk_thread_.Run([this, id, page] { return WriteBlock(id, page); },
                     [this, node, slot](const absl::Status& status) {
                       --writes_in_flight_;
                       if (status.ok()) {
                         cache_.AddCopy(node, kDisk, slot);
                       } else {
                         Log(Severity::kWarning, "KV stays off the disk for a while: %s",
                             status.message());
                         no_writes_until_ = absl::Now() + kPauseAfterWriteError;
                         cache_.pool(kDisk).Free(slot);
                       }
                       cache_.EndRead(node, kHost);
                     });
  }
}

}  // namespace parley
