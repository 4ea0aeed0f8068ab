#include "common/text_file.h"

#include <fstream>

#include "common/status.h"
#include "common/unicode.h"

namespace parley {

absl::StatusOr<std::string> ReadWholeFile(const std::filesystem::path& path) {
  constexpr size_t kMaxBytes = size_t{256} << 20;
  std::error_code error;
  const size_t size = std::filesystem::file_size(path, error);
  if (error) return InvalidArgument("cannot read %s: %s", path.string(), error.message());
  if (size > kMaxBytes) {
    return InvalidArgument("%s has %d bytes; the limit is %d", path.string(), size, kMaxBytes);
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

absl::StatusOr<std::string> ReadTextFile(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(std::string text, ReadWholeFile(path));
  RETURN_IF_ERROR(WithContext(CheckUtf8(text), path.string()));
  return std::string(WithoutByteOrderMark(text));
}

bool IsPresent(const std::filesystem::path& path) {
  std::error_code error;
  return std::filesystem::exists(std::filesystem::symlink_status(path, error));
}

}  // namespace parley
