#include "worker/parallel/follower.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <thread>

#include "common/status.h"
#include "worker/parallel/protocol.h"

namespace parley {
namespace {

constexpr absl::Duration kTransferPollInterval = absl::Microseconds(100);

// This rank's part of rank 0's host memory, by the addresses there. Thread-safe.
class HostMirror {
 public:
  struct Piece {
    int64_t leader_page_bytes = 0;
    int64_t page_bytes = 0;
    int64_t pages = 0;
    std::shared_ptr<std::byte> memory;
  };

  void Add(uintptr_t address, Piece piece) {
    const std::lock_guard lock(mutex_);
    pieces_[address] = std::move(piece);
  }

  void Remove(uintptr_t address) {
    const std::lock_guard lock(mutex_);
    pieces_.erase(address);
  }

  std::span<std::byte> Page(uintptr_t address) {
    const std::lock_guard lock(mutex_);
    const auto after = pieces_.upper_bound(address);
    PARLEY_CHECK(after != pieces_.begin());
    const auto& [start, piece] = *std::prev(after);
    const auto index = static_cast<int64_t>(address - start) / piece.leader_page_bytes;
    PARLEY_CHECK(index < piece.pages);
    return {piece.memory.get() + index * piece.page_bytes, static_cast<size_t>(piece.page_bytes)};
  }

 private:
  std::mutex mutex_;
  std::map<uintptr_t, Piece> pieces_;
};

absl::StatusOr<std::string> NoResult(const absl::Status& status) {
  if (!status.ok()) return status;
  return std::string();
}

class Follower {
 public:
  explicit Follower(ShardBackend& backend)
      : backend_(backend),
        steps_(backend.group().links()[0][Link::kSteps]),
        memory_(backend.group().links()[0][Link::kMemory]) {}

  absl::Status Run() {
    Watchdog& watchdog = backend_.group().watchdog();
    std::thread memory_thread([&] { watchdog.Fail(ServeMemory()).IgnoreError(); });
    absl::Status status = watchdog.Fail(ServeSteps());
    memory_thread.join();
    return status;
  }

 private:
  struct Transfers {
    int64_t started = 0;
    int64_t reported = 0;
  };

  absl::Status ServeSteps() {
    while (true) {
      RETURN_IF_ERROR(ReportTransfers());
      const bool copying = std::ranges::any_of(
          transfers_, [](const Transfers& lane) { return lane.reported < lane.started; });
      if (copying && !steps_.Readable(kTransferPollInterval)) continue;
      ASSIGN_OR_RETURN(std::string message, steps_.Receive());
      wire::Reader arguments(std::move(message));
      const auto call = arguments.Take<StepCall>();
      RETURN_IF_ERROR(Make(call, arguments));
      if (call == StepCall::kUnload) return absl::OkStatus();
    }
  }

  absl::Status Make(StepCall call, wire::Reader& arguments) {
    switch (call) {
      case StepCall::kLaunch: {
        ASSIGN_OR_RETURN(const auto plan, arguments.Read<StepPlan>());
        return backend_.Launch(plan);
      }
      case StepCall::kSetMasks: {
        ASSIGN_OR_RETURN(const auto words, arguments.Read<std::vector<std::vector<uint32_t>>>());
        return backend_.SetMasks(std::vector<TokenMask>(words.begin(), words.end()));
      }
      case StepCall::kWait: {
        ASSIGN_OR_RETURN(const std::vector<SampleResult> results, backend_.Wait());
        return steps_.Send(wire::Encode(Report::kStep, DigestOf(results)));
      }
      case StepCall::kStartTransfer: {
        const auto direction = arguments.Take<TransferDirection>();
        auto pages = arguments.Take<std::vector<PageTransfer>>();
        for (PageTransfer& page : pages) {
          page.host = host_.Page(reinterpret_cast<uintptr_t>(page.host)).data();
        }
        ++transfers_[static_cast<int>(direction)].started;
        return backend_.StartTransfer(direction, pages);
      }
      case StepCall::kUnload:
        return Answer(std::string());
      case StepCall::kReserve:
        return Answer(NoResult(backend_.Reserve(arguments.Take<StepLimits>())));
      case StepCall::kAllocatePages:
        return Answer(NoResult(backend_.AllocatePages(arguments.Take<int>())));
      case StepCall::kFillPages:
        return Answer(NoResult(backend_.FillPages(arguments.Take<uint8_t>())));
      case StepCall::kSetAdapter: {
        const auto index = arguments.Take<int32_t>();
        ASSIGN_OR_RETURN(const auto adapter, arguments.Read<ModelAdapter>());
        return Answer(NoResult(backend_.SetAdapter(index, adapter)));
      }
      case StepCall::kReadBuffer: {
        const auto buffer = arguments.Take<BufferId>();
        const auto values = backend_.ReadBuffer(buffer, arguments.Take<int>());
        return values.ok() ? Answer(wire::Encode(*values)) : Answer(values.status());
      }
    }
    return absl::InternalError("an unknown call");
  }

  absl::Status Answer(const absl::StatusOr<std::string>& answer) {
    return steps_.Send(EncodeAnswer(answer));
  }

  absl::Status ReportTransfers() {
    for (const auto direction : {TransferDirection::kToHost, TransferDirection::kToDevice}) {
      auto& [started, reported] = transfers_[static_cast<int>(direction)];
      if (reported == started) continue;
      ASSIGN_OR_RETURN(const int64_t finished, backend_.FinishedTransfers(direction));
      if (std::exchange(reported, finished) == finished) continue;
      RETURN_IF_ERROR(steps_.Send(wire::Encode(Report::kTransfers, direction, finished)));
    }
    return absl::OkStatus();
  }

  absl::Status ServeMemory() {
    while (true) {
      ASSIGN_OR_RETURN(std::string message, memory_.Receive());
      wire::Reader arguments(std::move(message));
      const auto call = arguments.Take<MemoryCall>();
      if (call == MemoryCall::kUnload) return absl::OkStatus();
      if (call == MemoryCall::kFreeHost) {
        host_.Remove(arguments.Take<uintptr_t>());
      } else {
        RETURN_IF_ERROR(memory_.Send(EncodeAnswer(Make(call, arguments))));
      }
    }
  }

  absl::StatusOr<std::string> Make(MemoryCall call, wire::Reader& arguments) {
    if (call == MemoryCall::kInfo) return wire::Encode(DescribeThisRank(backend_.Info()));
    const auto address = arguments.Take<uintptr_t>();
    if (call == MemoryCall::kAllocateHost) {
      HostMirror::Piece piece = {.leader_page_bytes = arguments.Take<int64_t>(),
                                 .page_bytes = backend_.Info().page_bytes,
                                 .pages = arguments.Take<int64_t>()};
      ASSIGN_OR_RETURN(piece.memory, backend_.AllocateHost(piece.pages * piece.page_bytes));
      host_.Add(address, std::move(piece));
      return std::string();
    }
    const std::span<std::byte> page = host_.Page(address);
    if (call == MemoryCall::kReadHostPage) {
      return std::string(reinterpret_cast<const char*>(page.data()), page.size());
    }
    const auto part = arguments.Take<std::vector<std::byte>>();
    PARLEY_CHECK(part.size() == page.size());
    std::ranges::copy(part, page.begin());
    return std::string();
  }

  ShardBackend& backend_;
  const Channel& steps_;
  const Channel& memory_;
  HostMirror host_;
  Transfers transfers_[2];
};

}  // namespace

absl::Status Follow(ShardBackend& backend) { return Follower(backend).Run(); }

}  // namespace parley
