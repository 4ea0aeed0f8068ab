#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "kernels/backend.h"
#include "worker/engine/block_folder.h"
#include "worker/engine/engine_options.h"
#include "worker/engine/host_tier.h"
#include "worker/engine/memory_plan.h"
#include "worker/engine/prefix_cache.h"
#include "worker/engine/task_thread.h"

namespace parley {

// Moves cached pages between tiers, beside the steps. It copies the coldest pages of a tier to the
// next one before their slots are needed, so that eviction never waits: a page that has no lower
// copy by then is just dropped. Used on the engine's thread only. Only Create blocks.
class Offloader {
 public:
  static absl::StatusOr<std::unique_ptr<Offloader>> Create(Backend& backend, PrefixCache& cache,
                                                           const MemoryPlan& plan,
                                                           const TierOptions& options);
  // Waits for the device's copies, which use memory that this owns.
  ~Offloader();

  // Starts to bring a pinned node to the device. Does nothing while there is no room for it.
  void StartLoad(CacheNode* node);

  // Whether running sequences hold so much of the pool that their pages will be evicted as soon as
  // they end, with no time to copy them first.
  bool WantsRunningPages() const;
  // Starts to copy a node that is on the device to host memory, unless it is in a lower tier or on
  // its way. Does nothing if all that host memory holds was used later.
  void StartSave(CacheNode* node);

  // Records the copies that have ended.
  absl::Status Collect();
  // Starts the loads that were asked for, and the copies that are due.
  absl::Status Dispatch();

  bool busy() const;

 private:
  // A page on its way between host memory and the device.
  struct Move {
    CacheNode* node;
    Tier source;
    int32_t target_slot;
    std::byte* host;
    int64_t batch = 0;  // Counts StartTransfer calls; 0 until it starts.
  };
  struct Lane {
    std::deque<Move> moves;
    int64_t batches = 0;
  };

  Offloader(Backend& backend, PrefixCache& cache, const MemoryPlan& plan, int host_slots);
  absl::Status OpenDisk(const TierOptions& options);
  // On the disk's thread. A block holds every rank's part of its page.
  absl::Status WriteBlock(int64_t id, std::span<const std::byte> page);
  absl::Status ReadBlock(int64_t id, std::span<std::byte> page);

  Lane& lane(TransferDirection direction) { return lanes_[static_cast<int>(direction)]; }
  absl::Status StartMoves(TransferDirection direction);
  void FinishMove(const Move& move);

  // The idle nodes next in line for eviction from `tier` that no lower tier holds.
  std::vector<CacheNode*> Unsaved(Tier tier, int spare_slots) const;
  void GrowHost();
  void SaveToDisk();
  int32_t TakeHostSlot(const CacheNode& node);
  bool DiskAccepts(const CacheNode& node) const;
  void ReadFromDisk(CacheNode* node, int32_t page);

  Backend& backend_;
  PrefixCache& cache_;
  const int64_t page_bytes_;
  const int margin_pages_;  // How far ahead of eviction it copies.
  const int host_slots_;
  const int batch_pages_;
  std::array<Lane, 2> lanes_;
  HostTier host_;

  std::unique_ptr<BlockFolder> folder_;  // Null without a disk tier.
  std::vector<int64_t> block_ids_;       // By disk slot.
  int64_t next_block_id_ = 0;
  int writes_in_flight_ = 0;
  absl::Time no_writes_until_ = absl::InfinitePast();
  std::shared_ptr<std::byte> read_memory_;
  std::vector<std::byte*> free_read_buffers_;
  std::vector<std::byte> whole_page_;  // The disk thread's; empty where there is one rank.
  TaskThread disk_thread_;
};

}  // namespace parley
