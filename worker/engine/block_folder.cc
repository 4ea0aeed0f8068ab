#include "worker/engine/block_folder.h"

#include <fcntl.h>
#include <unistd.h>
#include <xxhash.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <system_error>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "common/status.h"

namespace parley {
namespace {

namespace fs = std::filesystem;

absl::Status SystemError(std::string_view action, const std::string& path, int error = errno) {
  return Error(absl::StatusCode::kFailedPrecondition, "cannot %s %s: %s", action, path,
               std::generic_category().message(error));
}

// The id is part of it, so that one block's file cannot pass for another's.
uint64_t Checksum(int64_t id, std::span<const std::byte> page) {
  return XXH3_64bits_withSeed(page.data(), page.size(), id);
}

}  // namespace

absl::StatusOr<std::unique_ptr<BlockFolder>> BlockFolder::Create(const std::string& parent,
                                                                 std::string fingerprint) {
  std::error_code error;
  fs::create_directories(parent, error);
  if (error) return SystemError("create the KV folder", parent, error.value());

  ASSIGN_OR_RETURN(auto folder, LockedFolder::Create(parent, "parley-kv-"));
  return std::unique_ptr<BlockFolder>(new BlockFolder(std::move(folder), std::move(fingerprint)));
}

std::string BlockFolder::BlockPath(int64_t id) const {
  return absl::StrFormat("%s/%d.kv", folder_->path(), id);
}

absl::Status BlockFolder::Write(int64_t id, std::span<const std::byte> page) const {
  const std::string path = BlockPath(id);
  const int descriptor = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  if (descriptor < 0) return SystemError("create", path);
  std::FILE* file = fdopen(descriptor, "w");
  if (file == nullptr) {
    close(descriptor);
    return SystemError("open", path);
  }
  const uint64_t checksum = Checksum(id, page);
  std::fwrite(page.data(), 1, page.size(), file);
  std::fwrite(fingerprint_.data(), 1, fingerprint_.size(), file);
  std::fwrite(&checksum, 1, sizeof(checksum), file);
  const bool failed = std::ferror(file) != 0;
  return std::fclose(file) != 0 || failed ? SystemError("write", path) : absl::OkStatus();
}

absl::Status BlockFolder::Read(int64_t id, std::span<std::byte> page) const {
  const std::string path = BlockPath(id);
  std::FILE* file = std::fopen(path.c_str(), "re");
  if (file == nullptr) return SystemError("open", path);
  const absl::Cleanup close_file = [file] { std::fclose(file); };
  const auto read = [file](void* into, size_t bytes) {
    return std::fread(into, 1, bytes, file) == bytes;
  };
  std::string fingerprint(fingerprint_.size(), '\0');
  uint64_t checksum = 0;
  const char* fault = nullptr;
  if (!read(page.data(), page.size()) || !read(fingerprint.data(), fingerprint.size()) ||
      !read(&checksum, sizeof(checksum))) {
    fault = "is cut short";
  } else if (fingerprint != fingerprint_) {
    fault = "has another replica's fingerprint";
  } else if (checksum != Checksum(id, page)) {
    fault = "fails its checksum";
  }
  return fault ? Error(absl::StatusCode::kDataLoss, "%s %s", path, fault) : absl::OkStatus();
}

absl::Status BlockFolder::Remove(int64_t id) const {
  const std::string path = BlockPath(id);
  if (unlink(path.c_str()) == 0 || errno == ENOENT) return absl::OkStatus();
  return SystemError("remove", path);
}

}  // namespace parley
