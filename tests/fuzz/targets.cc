#include "tests/fuzz/targets.h"

#include <filesystem>
#include <fstream>

#include "common/log.h"
#include "common/random_id.h"
#include "common/text_file.h"

namespace parley::fuzz {
namespace {

namespace fs = std::filesystem;

struct ScratchFolder {
  ~ScratchFolder() { fs::remove_all(path); }

  const fs::path path = fs::temp_directory_path() / ("parley-fuzz-" + RandomId());
};

}  // namespace

bool CheckRefusal(const absl::Status& status) {
  if (absl::IsInternal(status) || status.message().empty()) {
    FailCheck(__FILE__, __LINE__, status.ToString().c_str());
  }
  return false;
}

const Tokenizer& TinyTokenizer() {
  static const auto tokenizer = Tokenizer::Load("tests/fixtures/models/tiny-chat").value();
  return *tokenizer;
}

std::string Fixture(const std::string& path) {
  return ReadWholeFile("tests/fixtures/" + path).value();
}

std::string Scratch(const std::string& name, std::string_view content) {
  static const ScratchFolder folder;
  const fs::path path = folder.path / name;
  fs::create_directories(path.parent_path());
  fs::remove(path);  // Overwriting a file makes ext4 write it to the disk.
  PARLEY_CHECK(std::ofstream(path, std::ios::binary).write(content.data(), content.size()).good());
  return path;
}

}  // namespace parley::fuzz
