#include "worker/engine/host_tier.h"

#include <algorithm>
#include <utility>

#include "common/log.h"
#include "common/status.h"

namespace parley {
namespace {

// The driver may hold up launches while it pins a piece, so pieces stay small.
constexpr int64_t kPieceBytes = int64_t{64} << 20;

}  // namespace

HostTier::HostTier(Backend& backend, SlotPool& pool, int max_slots)
    : backend_(backend),
      pool_(pool),
      page_bytes_(backend.Info().page_bytes),
      piece_slots_(std::max<int64_t>(1, kPieceBytes / page_bytes_)),
      max_slots_(max_slots) {}

void HostTier::KeepFree(int needed_slots, int wanted_slots) {
  for (TaskThread& allocator : allocators_) allocator.Collect();
  for (TaskThread& allocator : allocators_) {
    const int slots = std::min(piece_slots_, ungrown() - coming_slots_);
    const int free = static_cast<int>(pool_.free.size()) + coming_slots_;
    if (slots <= 0 || free >= (busy() ? needed_slots : std::max(needed_slots, wanted_slots)))
      return;
    if (!allocator.busy()) StartPiece(allocator, slots);
  }
}

void HostTier::StartPiece(TaskThread& allocator, int slots) {
  coming_slots_ += slots;
  const auto piece = std::make_shared<std::shared_ptr<std::byte>>();
  allocator.Run(
      [this, piece, slots]() -> absl::Status {
        ASSIGN_OR_RETURN(*piece, backend_.AllocateHost(slots * page_bytes_));
        return absl::OkStatus();
      },
      [this, piece, slots](const absl::Status& status) {
        coming_slots_ -= slots;
        if (status.ok()) {
          for (int i = 0; i < slots; ++i) addresses_.push_back(piece->get() + i * page_bytes_);
          pieces_.push_back(std::move(*piece));
          pool_.Grow(slots);
          return;
        }
        max_slots_ = pool_.capacity + coming_slots_;
        if (std::exchange(refused_, true)) return;
        Log(Severity::kWarning, "KV in host memory stops growing at %d MiB: %s",
            pool_.capacity * page_bytes_ >> 20, status.message());
      });
}

}  // namespace parley
