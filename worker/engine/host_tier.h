#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "kernels/backend.h"
#include "worker/engine/slot_pool.h"
#include "worker/engine/task_thread.h"

namespace parley {

// The memory behind a pool of host slots. Pinning memory is slow, so it grows a piece at a time,
// on threads of its own.
class HostTier {
 public:
  HostTier(Backend& backend, SlotPool& pool, int max_slots);

  // Adds finished pieces to the pool, and asks for more: on every thread while fewer than
  // `needed_slots` are free, and on one while fewer than `wanted_slots` are.
  void KeepFree(int needed_slots, int wanted_slots);

  // Slots that the budget allows and that are not allocated yet.
  int ungrown() const { return max_slots_ - pool_.capacity; }
  bool busy() const { return coming_slots_ > 0; }

  std::byte* Address(int32_t slot) const { return addresses_[slot]; }

 private:
  // Most of the time goes to the first touch of each page of memory, which threads can share.
  static constexpr int kAllocators = 4;

  void StartPiece(TaskThread& allocator, int slots);

  Backend& backend_;
  SlotPool& pool_;
  const int64_t page_bytes_;
  const int piece_slots_;
  int max_slots_;
  int coming_slots_ = 0;
  bool refused_ = false;
  std::vector<std::shared_ptr<std::byte>> pieces_;
  std::vector<std::byte*> addresses_;  // By slot.
  std::array<TaskThread, kAllocators> allocators_;
};

}  // namespace parley
