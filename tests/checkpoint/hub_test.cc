#include "worker/checkpoint/hub.h"

#include <openssl/evp.h>

#include <cstdlib>
#include <future>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "tests/checkpoint/mock_server.h"
#include "tests/checkpoint/support.h"
#include "worker/checkpoint/weight_files.h"

namespace parley {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::SizeIs;

constexpr char kWeights[] = "model.safetensors";

std::string Hash(const EVP_MD* kind, const std::string& bytes) {
  unsigned char hash[EVP_MAX_MD_SIZE];
  unsigned int size = 0;
  EVP_Digest(bytes.data(), bytes.size(), hash, &size, kind, nullptr);
  return absl::BytesToHexString({reinterpret_cast<char*>(hash), size});
}

class HubTest : public testing::Test {
 protected:
  HubTest() {
    for (int i = 0; i < 10000; ++i) files_[kWeights] += std::to_string(i);
  }

  std::string Tree(const std::string& folder) const {
    std::vector<std::string> entries = {R"({"type":"directory","path":"onnx"})"};
    for (const auto& [name, bytes] : files_) {
      if (const std::string parent = fs::path(name).parent_path(); parent != folder) {
        entries.push_back(R"({"type":"directory","path":")" + parent + R"("})");
        continue;
      }
      const std::string git_blob = "blob " + std::to_string(bytes.size()) + '\0' + bytes;
      const std::string lfs = R"({"oid":")" + Hash(EVP_sha256(), bytes) + R"("})";
      entries.push_back(absl::StrFormat(
          R"({"type":"file","path":"%s","size":%d,"oid":"%s","lfs":%s})", name, bytes.size(),
          Hash(EVP_sha1(), git_blob), name.ends_with(".safetensors") ? lfs : "null"));
    }
    return "[" + absl::StrJoin(entries, ",") + "]";
  }

  MockReply Handle(const MockRequest& request) const {
    if (outage_) return {503};
    if (request.path == "/api/models/org/tiny/revision/main") {
      return {.body = R"({"sha":")" + commit_ + R"("})"};
    }
    if (const std::string tree = "/api/models/org/tiny/tree/" + commit_;
        request.path.starts_with(tree)) {
      return {.body = Tree(fs::path(request.path.substr(tree.size())).relative_path())};
    }
    const std::string files = "/org/tiny/resolve/" + commit_ + "/";
    if (!request.path.starts_with(files)) return {404};
    const std::string name = request.path.substr(files.size());
    if (name == kWeights && serve_weights_) return serve_weights_(request);
    return ServeRange(request, files_.at(name));
  }

  absl::StatusOr<fs::path> Resolve(const std::string& name = "org/tiny") {
    return ResolveModel(name, ModelFiles::kAll, settings_);
  }

  void ExpectWholeWeights() { EXPECT_EQ(ReadWhole(ValueOf(Resolve()) / kWeights), weights()); }

  void LeavePartialDownload(const std::string& bytes) const {
    cache_.Write("models--org--tiny/blobs/" + Hash(EVP_sha256(), weights()) + ".incomplete", bytes);
  }

  const std::string& weights() const { return files_.at(kWeights); }

  std::map<std::string, std::string> files_ = {
      {"config.json", "{}"}, {"tokenizer.json", "{ }"},  {"vocab.json", "{  }"},
      {"README.md", "hi"},   {"pytorch_model.bin", "x"}, {"chat_template.jinja", ""}};
  std::string commit_ = std::string(40, 'a');
  bool outage_ = false;
  std::function<MockReply(const MockRequest&)> serve_weights_;
  ScratchFolder cache_;
  MockServer hub_{[this](const MockRequest& request) { return Handle(request); }};
  HubSettings settings_{hub_.url(), cache_.path(), "secret"};
};

TEST_F(HubTest, DownloadsOnlyWhatIsNeededIntoTheHubsLayout) {
  const fs::path root = cache_.path() / "models--org--tiny";
  const fs::path folder = ValueOf(Resolve());
  EXPECT_EQ(folder, root / "snapshots" / commit_);
  EXPECT_THAT(ValueOf(ListFolder(folder)),
              ElementsAre("chat_template.jinja", "config.json", kWeights, "tokenizer.json"));
  EXPECT_EQ(fs::read_symlink(folder / kWeights), "../../blobs/" + Hash(EVP_sha256(), weights()));
  EXPECT_EQ(ReadWhole(root / "refs/main"), commit_);
  ExpectWholeWeights();
  EXPECT_THAT(hub_.RequestsEndingWith(kWeights), SizeIs(1));
}

TEST_F(HubTest, LeavesTheWeightsOutOnRequest) {
  EXPECT_EQ(ErrorOf(ResolveModel("org/tiny", ModelFiles::kWithoutWeights, settings_)), "");
  EXPECT_THAT(hub_.RequestsEndingWith(kWeights), SizeIs(0));
  settings_.offline = true;
  EXPECT_THAT(ErrorOf(Resolve()), HasSubstr("no weights"));
}

TEST_F(HubTest, FetchesTheShardsThatTheIndexLists) {
  files_.erase(kWeights);
  files_["model.safetensors.index.json"] =
      R"({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})";
  for (const char* name : {"1.safetensors", "2.safetensors", "whole.safetensors"}) {
    files_[name] = name;
  }
  const fs::path folder = ValueOf(Resolve());
  EXPECT_EQ(ReadWhole(folder / "2.safetensors"), "2.safetensors");
  EXPECT_FALSE(fs::exists(folder / "whole.safetensors"));
}

TEST_F(HubTest, FetchesTheTemplateForTools) {
  constexpr char kTemplate[] = "additional_chat_templates/tool_use.jinja";
  files_[kTemplate] = "{{ tools }}";
  EXPECT_EQ(ReadWhole(ValueOf(Resolve()) / kTemplate), "{{ tools }}");
}

TEST_F(HubTest, ANewCommitReusesUnchangedFiles) {
  ExpectWholeWeights();
  commit_ = std::string(40, 'b');
  files_["config.json"] = "{\n}";
  EXPECT_EQ(ReadWhole(ValueOf(Resolve()) / "config.json"), "{\n}");
  EXPECT_THAT(hub_.RequestsEndingWith(kWeights), SizeIs(1));
}

TEST_F(HubTest, ACachedModelOutlivesTheHub) {
  outage_ = true;
  EXPECT_THAT(ErrorOf(Resolve()), HasSubstr("HTTP 503"));
  outage_ = false;
  ExpectWholeWeights();
  outage_ = true;
  ExpectWholeWeights();
}

TEST_F(HubTest, OfflineModeAsksNothing) {
  ExpectWholeWeights();
  const size_t requests = hub_.RequestsEndingWith("").size();
  settings_.offline = true;
  ExpectWholeWeights();
  EXPECT_EQ(ErrorOf(Resolve("org/tiny@" + commit_)), "");
  EXPECT_THAT(ErrorOf(Resolve("org/other")), HasSubstr("HF_HUB_OFFLINE"));
  EXPECT_THAT(hub_.RequestsEndingWith(""), SizeIs(requests));
}

TEST_F(HubTest, GoesOnWhereEachBrokenConnectionEnded) {
  serve_weights_ = [&](const MockRequest& request) {
    MockReply reply = ServeRange(request, weights());
    reply.cut_after = 5000;
    return reply;
  };
  ExpectWholeWeights();
  EXPECT_EQ(hub_.RequestsEndingWith(kWeights).back().first_byte, 35000);
}

TEST_F(HubTest, GoesOnWhereAnEarlierProcessEnded) {
  LeavePartialDownload(weights().substr(0, 777));
  ExpectWholeWeights();
  EXPECT_EQ(hub_.RequestsEndingWith(kWeights).at(0).first_byte, 777);
}

TEST_F(HubTest, StartsOverAfterADamagedPartialFile) {
  LeavePartialDownload("damaged");
  ExpectWholeWeights();
}

TEST_F(HubTest, StartsOverIfTheServerIgnoresRanges) {
  LeavePartialDownload(weights().substr(0, 777));
  serve_weights_ = [&](const MockRequest&) { return MockReply{.body = weights()}; };
  ExpectWholeWeights();
}

TEST_F(HubTest, KeepsNothingOfTheWrongHashOrSize) {
  std::string served = "!" + weights().substr(1);
  serve_weights_ = [&](const MockRequest&) { return MockReply{.body = served}; };
  EXPECT_THAT(ErrorOf(Resolve()), AllOf(HasSubstr(kWeights), HasSubstr("hash")));
  served = weights() + "!";
  EXPECT_THAT(ErrorOf(Resolve()), HasSubstr("longer"));
  served = weights();
  ExpectWholeWeights();
}

TEST_F(HubTest, TheTokenStaysWithTheHub) {
  const MockServer storage(
      [&](const MockRequest& request) { return ServeRange(request, weights()); });
  serve_weights_ = [&](const MockRequest&) {
    return MockReply{302, "elsewhere", "Location: " + storage.url() + "/blob\r\n"};
  };
  ExpectWholeWeights();
  EXPECT_EQ(hub_.RequestsEndingWith(kWeights).at(0).authorization, "Bearer secret");
  EXPECT_EQ(storage.RequestsEndingWith("blob").at(0).authorization, "");
}

TEST_F(HubTest, WorkersThatStartTogetherDownloadOnce) {
  std::vector<std::future<void>> workers(6);
  for (auto& worker : workers)
    worker = std::async(std::launch::async, [&] { ExpectWholeWeights(); });
  for (auto& worker : workers) worker.get();
  EXPECT_THAT(hub_.RequestsEndingWith(kWeights), SizeIs(1));
}

TEST_F(HubTest, SaysWhatToDoAboutGatedAndUnknownModels) {
  serve_weights_ = [](const MockRequest&) {
    return MockReply{401, "", "X-Error-Message: Access is restricted\r\n"};
  };
  EXPECT_THAT(ErrorOf(Resolve()), AllOf(HasSubstr("Access is restricted"), HasSubstr("gated"),
                                        HasSubstr("HF_TOKEN"), testing::Not(HasSubstr("secret"))));
  EXPECT_THAT(ErrorOf(Resolve("org/typo")),
              AllOf(HasSubstr("org/typo"), HasSubstr("no such model")));
}

TEST_F(HubTest, PathsAreNeverSentToTheHub) {
  EXPECT_EQ(ValueOf(Resolve(cache_.path())), cache_.path());
  EXPECT_THAT(ErrorOf(Resolve(cache_.Write(kWeights, ""))), HasSubstr("--weights"));
  for (const char* name : {"", "./missing", "/missing/model", "a/b/c", "a/b c", "org/tiny@../x"}) {
    EXPECT_THAT(ErrorOf(Resolve(name)), HasSubstr("neither a folder nor")) << name;
  }
  EXPECT_THAT(hub_.RequestsEndingWith(""), SizeIs(0));
}

// In a child process, so that the variables do not reach other tests.
TEST(HubSettingsDeathTest, FollowTheEnvironment) {
  const ScratchFolder home;
  home.Write("token", "from-file\r\n");
  const auto check = [&] {
    clearenv();
    setenv("HOME", "/home/user", 1);
    EXPECT_EQ(HubSettings::FromEnvironment().cache, "/home/user/.cache/huggingface/hub");
    setenv("HF_HOME", home.path().c_str(), 1);
    EXPECT_EQ(HubSettings::FromEnvironment().cache, home.path() / "hub");
    EXPECT_EQ(HubSettings::FromEnvironment().token, "from-file");
    EXPECT_FALSE(HubSettings::FromEnvironment().offline);
    setenv("HF_HUB_CACHE", "/cache", 1);
    setenv("HF_TOKEN", "own", 1);
    setenv("HF_ENDPOINT", "http://mirror.invalid/", 1);
    setenv("HF_HUB_OFFLINE", "True", 1);
    EXPECT_THAT(HubSettings::FromEnvironment(),
                testing::FieldsAre("http://mirror.invalid", fs::path("/cache"), "own", true));
    _exit(testing::Test::HasFailure() ? 1 : 0);
  };
  EXPECT_EXIT(check(), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace parley
