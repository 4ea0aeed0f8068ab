#include "worker/checkpoint/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>

#include "absl/cleanup/cleanup.h"
#include "common/status.h"

namespace parley {

absl::StatusOr<std::shared_ptr<const MappedFile>> MappedFile::Open(
    const std::filesystem::path& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return absl::ErrnoToStatus(errno, path.string());
  const absl::Cleanup closer = [descriptor] { close(descriptor); };
  struct stat facts{};
  if (fstat(descriptor, &facts) != 0) return absl::ErrnoToStatus(errno, path.string());
  if (!S_ISREG(facts.st_mode)) return InvalidArgument("%s is not a file", path.string());
  const auto size = static_cast<size_t>(facts.st_size);
  void* data = size == 0 ? nullptr : mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (data == MAP_FAILED) return absl::ErrnoToStatus(errno, path.string());
  return std::shared_ptr<const MappedFile>(
      new MappedFile({static_cast<std::byte*>(data), size},
                     absl::StrFormat("%d:%d@%d.%d", facts.st_dev, facts.st_ino,
                                     facts.st_mtim.tv_sec, facts.st_mtim.tv_nsec)));
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(const_cast<std::byte*>(bytes_.data()), bytes_.size());
}

void MappedFile::Release(std::span<const std::byte> range) const {
  const size_t offset =
      reinterpret_cast<uintptr_t>(range.data()) - reinterpret_cast<uintptr_t>(bytes_.data());
  if (offset >= bytes_.size() || range.size() > bytes_.size() - offset) return;
  const size_t slack = offset % static_cast<size_t>(sysconf(_SC_PAGESIZE));
  madvise(const_cast<std::byte*>(range.data()) - slack, range.size() + slack, MADV_DONTNEED);
}

}  // namespace parley
