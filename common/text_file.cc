#include "common/text_file.h"

#include <fstream>

#include "common/status.h"
#include "common/unicode.h"

namespace parley {
namespace {

constexpr size_t kMaxBytes = size_t{256} << 20;
constexpr size_t kMaxSettingsBytes = size_t{16} << 20;

absl::StatusOr<std::string> ReadBytes(const std::filesystem::path& path, size_t max_bytes) {
  std::error_code error;
  // A pipe would be empty the second time.
  if (const auto status = std::filesystem::status(path, error);
      !error && !std::filesystem::is_regular_file(status)) {
    return InvalidArgument("%s is not a regular file", path.string());
  }
  const size_t size = std::filesystem::file_size(path, error);
  if (error) return InvalidArgument("cannot read %s: %s", path.string(), error.message());
  if (size > max_bytes) {
    return InvalidArgument("%s has %d bytes; the limit is %d", path.string(), size, max_bytes);
  }
  std::string content(size, '\0');
  if (!std::ifstream(path, std::ios::binary).read(content.data(), size)) {
    return InvalidArgument("cannot read %s: %s", path.string(),
                           std::generic_category().message(errno));
  }
  if (content.starts_with("version https://git-lfs")) {
    return InvalidArgument("%s is a Git LFS pointer; run `git lfs pull`", path.string());
  }
  return content;
}

absl::StatusOr<std::string> ReadText(const std::filesystem::path& path, size_t max_bytes) {
  ASSIGN_OR_RETURN(std::string text, ReadBytes(path, max_bytes));
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    return InvalidArgument("%s is UTF-16; save it as UTF-8", path.string());
  }
  text.erase(0, text.size() - WithoutByteOrderMark(text).size());
  return text;
}

}  // namespace

absl::StatusOr<std::string> ReadWholeFile(const std::filesystem::path& path) {
  return ReadBytes(path, kMaxBytes);
}

absl::StatusOr<std::string> ReadTextFile(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(std::string text, ReadText(path, kMaxBytes));
  if (const absl::Status status = CheckUtf8(text); !status.ok()) {
    return InvalidArgument("%s: %s; save it as plain, uncompressed UTF-8", path.string(),
                           status.message());
  }
  return text;
}

absl::StatusOr<std::string> ReadSettingsFile(const std::filesystem::path& path) {
  return ReadText(path, kMaxSettingsBytes);
}

bool IsPresent(const std::filesystem::path& path) {
  std::error_code error;
  return std::filesystem::exists(std::filesystem::symlink_status(path, error));
}

}  // namespace parley
