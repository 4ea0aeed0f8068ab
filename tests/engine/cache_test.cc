#include <filesystem>
#include <fstream>

#include "gmock/gmock.h"
#include "tests/engine/harness.h"
#include "worker/engine/block_folder.h"

namespace parley {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using PrefixReuse = FakeEngineTest;

GenerationRequest Owned(const std::string& owner, std::vector<int32_t> tokens) {
  GenerationRequest request = Request(std::move(tokens), 1);
  request.cache_owner = owner;
  return request;
}

TEST_F(PrefixReuse, ReachesTheLastCommonToken) {
  Start();
  EXPECT_EQ(RunAndCheck(Request(Tokens(200, 1), 1)), 0);
  for (const int common : {1, 63, 64, 65, 128, 199, 200}) {
    EXPECT_EQ(RunAndCheck(Request(Join(Tokens(common, 1), {998, common}), 5)), common);
  }
  EXPECT_EQ(RunAndCheck(Request(Tokens(128, 1), 5)), 127);
}

TEST_F(PrefixReuse, TurnsOfOneConversationLeaveNoStalePages) {
  Start();
  std::vector<int32_t> history;
  for (int turn = 0; turn < 20; ++turn) {
    const GenerationRequest request = Request(Join(history, Tokens(9, turn)), 7);
    EXPECT_EQ(RunAndCheck(request), std::max<int>(history.size(), 1) - 1);
    history = Join(request.tokens, ExpectedReply(request).tokens);
  }
  EXPECT_EQ(engine_->Load().kv_cached_tokens, 320);
}

TEST_F(PrefixReuse, StaysWithinAScopeAndAnAdapter) {
  Start();
  GenerationRequest request = Request(Tokens(64, 1), 3);
  for (const int expected : {0, 63}) {
    for (const char* scope : {"tenant", "tenant 2", ""}) {
      request.cache_scope = scope;
      for (request.adapter = -1; request.adapter < 2; ++request.adapter) {
        EXPECT_EQ(RunAndCheck(request), expected) << scope << request.adapter;
      }
    }
  }
}

TEST_F(PrefixReuse, ComparesTokensAndWhatCameBefore) {
  Start();
  RunAndCheck(Request(Join({70}, Tokens(100, 1)), 3));
  EXPECT_EQ(RunAndCheck(Request(Join({326}, Tokens(100, 1)), 3)), 0);
  RunAndCheck(Request(Join(Tokens(64, 2), Tokens(70, 4)), 3));
  EXPECT_EQ(RunAndCheck(Request(Join(Tokens(64, 3), Tokens(70, 4)), 3)), 0);
}

TEST_F(PrefixReuse, EndsWhereTheHidingDiffers) {
  Start();
  const auto hiding = [](int key, int from) {
    GenerationRequest request = Request(Tokens(200, 1), 3);
    request.hidden_from.assign(200, kNeverHidden);
    request.hidden_from[key] = from;
    return request;
  };
  RunAndCheck(Request(Tokens(200, 1), 3));
  EXPECT_EQ(RunAndCheck(hiding(5, 150)), 150);
  EXPECT_EQ(RunAndCheck(hiding(5, 150)), 199);
  EXPECT_EQ(RunAndCheck(hiding(6, 150)), 150);
  EXPECT_EQ(RunAndCheck(hiding(5, 128)), 128);
  EXPECT_EQ(RunAndCheck(hiding(5, 201)), 199);
}

TEST_F(PrefixReuse, ScoresDoNotDependOnTheCache) {
  Start();
  GenerationRequest request = Request(Tokens(300, 1), 0);
  request.score_from = 1;
  EXPECT_EQ(RunAndCheck(request), 0);
  request.score_from = 150;
  EXPECT_EQ(RunAndCheck(request), 149);
}

TEST_F(PrefixReuse, FullPagesAreSharedWhileTheirRequestRuns) {
  Start();
  const GenerationRequest follower = Request(Tokens(200, 1), 1);
  std::shared_ptr<Call> second;
  Submit(Request(Tokens(200, 1), 100), [&](Call&, int n) {
    if (n == 1) second = Submit(follower);
    return true;
  })->Wait();
  ExpectRight(*second, follower);
  EXPECT_EQ(second->result.cached_tokens, 192);
}

TEST_F(PrefixReuse, EvictsTheEndOfTheLeastRecentlyUsed) {
  memory_.kv_cache_tokens = 512;
  Start();
  RunAndCheck(Request(Tokens(192, 1), 1));
  RunAndCheck(Request(Tokens(192, 2), 1));
  RunAndCheck(Request(Tokens(192, 3), 1));
  EXPECT_EQ(RunAndCheck(Request(Tokens(192, 1), 1)), 128);
}

TEST_F(PrefixReuse, APurgeLeavesExactlyWhatOthersUse) {
  Start();
  RunAndCheck(Owned("parent", Tokens(300, 1)));
  engine_->ClaimCache(Owned("idle fork", Tokens(150, 1)));
  RunAndCheck(Owned("busy fork", Join(Tokens(70, 1), Tokens(20, 2))));
  engine_->PurgeCache("parent");
  EXPECT_EQ(RunAndCheck(Owned("probe", Tokens(300, 1))), 150);
  engine_->PurgeCache("probe");
  engine_->PurgeCache("idle fork");
  EXPECT_EQ(RunAndCheck(Owned("probe", Tokens(300, 1))), 70);
  engine_->PurgeCache("probe");
  engine_->PurgeCache("busy fork");
  Sync();
  EXPECT_EQ(engine_->Load().kv_cached_tokens, 0);
}

TEST_F(PrefixReuse, APurgeCancelsItsOwnersRequest) {
  Start();
  GenerationRequest request = Owned("session", Tokens(100, 1));
  request.max_new_tokens = 400;
  const auto call = Submit(request, [&](Call&, int n) {
    if (n == 40) engine_->PurgeCache("session");
    return true;
  });
  EXPECT_TRUE(absl::IsCancelled(call->Wait().result.status));
  EXPECT_EQ(engine_->Load().kv_cached_tokens, 0);
}

class Tiers : public FakeEngineTest {
 protected:
  Tiers() { memory_.kv_cache_tokens = 512; }

  // Leaves the four full pages of `session_` on disk, and nothing in the other tiers.
  void OffloadToDisk() {
    UseDisk();
    Start();
    RunAndCheck(session_);
    ASSERT_TRUE(Eventually([&] { return engine_->Load().kv_disk_tokens == 256; }));
    RunAndCheck(Owned("filler", Tokens(511, 2)));
    ASSERT_TRUE(Eventually([&] { return engine_->Load().kv_disk_tokens == 256 + 448; }));
    engine_->PurgeCache("filler");
    ASSERT_TRUE(Eventually([&] { return BlockFiles().size() == 4; }));
    ASSERT_EQ(engine_->Load().kv_host_tokens, 0);
  }

  const GenerationRequest session_ = Owned("session", Tokens(300, 1));
};

TEST_F(Tiers, PagesComeBackFromHostMemory) {
  options_.tiers.host_bytes = 32 * kFakePageBytes;
  Start();
  RunAndCheck(session_);
  ASSERT_TRUE(Eventually([&] { return engine_->Load().kv_host_tokens == 320; }));
  RunAndCheck(Request(Tokens(511, 2), 1));
  EXPECT_EQ(RunAndCheck(session_), 299);
  EXPECT_EQ(backend_.host_bytes(), 32 * kFakePageBytes);
}

TEST_F(Tiers, ASmallPoolHasHostMemoryBeforeItsFirstRequest) {
  options_.tiers.host_bytes = 1000 * kFakePageBytes;
  Start();
  EXPECT_EQ(backend_.host_bytes(), 1000 * kFakePageBytes);
}

TEST_F(Tiers, PagesThatWillBeEvictedAtOnceAreCopiedWhileTheyRun) {
  options_.tiers.host_bytes = 1000 * kFakePageBytes;
  Start();
  const GenerationRequest request = Request(Tokens(300, 1), 100);
  std::atomic<int64_t> saved = 0;
  const auto note = [&](Call& /*call*/, int /*num_tokens*/) {
    saved = engine_->Load().kv_host_tokens;
    return true;
  };
  ExpectRight(*Submit(request, note), request);
  EXPECT_EQ(saved, 6 * kPageTokens);
}

TEST_F(Tiers, NoHostMemoryIsTakenWhileThePoolHasRoom) {
  memory_.kv_cache_tokens = 1 << 20;
  options_.tiers.host_bytes.reset();
  Start();
  RunAndCheck(session_);
  Sync();
  EXPECT_EQ(backend_.host_bytes(), 0);
}

TEST_F(Tiers, RequestsGoOnIfHostMemoryIsRefused) {
  options_.tiers.host_bytes = 32 * kFakePageBytes;
  backend_.RefuseHostMemory();
  Start();
  RunAndCheck(session_);
  RunAndCheck(Request(Tokens(511, 2), 1));
  EXPECT_EQ(RunAndCheck(session_), 0);
}

TEST_F(Tiers, PagesComeBackFromPrivateFiles) {
  OffloadToDisk();
  const fs::path file = BlockFiles().at(0);
  EXPECT_EQ(fs::status(file).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_EQ(fs::status(file.parent_path()).permissions(), fs::perms::owner_all);
  EXPECT_EQ(RunAndCheck(session_), 256);
  engine_.reset();
  EXPECT_TRUE(fs::is_empty(options_.tiers.disk_folder));
}

TEST_F(Tiers, BadBlocksAreRecomputed) {
  OffloadToDisk();
  const std::vector<fs::path> files = BlockFiles();
  fs::copy_file(files[0], files[3], fs::copy_options::overwrite_existing);
  std::fstream(files[0]).seekp(100).write("damage", 6);
  fs::resize_file(files[1], 10);
  fs::remove(files[2]);
  EXPECT_EQ(RunAndCheck(session_), 0);
  EXPECT_EQ(RunAndCheck(session_), 299);
}

TEST_F(Tiers, APurgeEmptiesEveryTier) {
  OffloadToDisk();
  RunAndCheck(session_);
  engine_->PurgeCache("session");
  EXPECT_TRUE(Eventually([&] {
    const EngineLoad load = engine_->Load();
    return load.kv_cached_tokens + load.kv_host_tokens + load.kv_disk_tokens == 0 &&
           BlockFiles().empty();
  }));
}

TEST_F(Tiers, RequestsGoOnIfTheDiskCannotBeWritten) {
  UseDisk();
  Start();
  fs::remove_all(options_.tiers.disk_folder);
  for (int i = 0; i < 10; ++i) RunAndCheck(Request(Tokens(300, i % 3), 5));
  // A block counts from the start of its write.
  EXPECT_TRUE(Eventually([&] { return engine_->Load().kv_disk_tokens == 0; }));
}

TEST_F(Tiers, OnlyAbandonedFoldersAreRemoved) {
  OffloadToDisk();
  const fs::path parent = options_.tiers.disk_folder;
  fs::create_directories(parent / "parley-kv-abcdef/left");
  fs::create_directories(parent / "parley-kv-notes of mine");
  EXPECT_TRUE(BlockFolder::Create(parent, "replica-2").ok());
  EXPECT_FALSE(fs::exists(parent / "parley-kv-abcdef"));
  EXPECT_TRUE(fs::exists(parent / "parley-kv-notes of mine"));
  EXPECT_EQ(BlockFiles().size(), 4);
}

TEST_F(Tiers, ABlockOfAnotherReplicaIsRefused) {
  UseDisk();
  const auto theirs = *BlockFolder::Create(options_.tiers.disk_folder, "replica-2");
  std::vector<std::byte> page(100);
  ASSERT_TRUE(theirs->Write(0, page).ok());
  const fs::path their_file = BlockFiles().at(0);
  const auto ours = *BlockFolder::Create(options_.tiers.disk_folder, "replica-1");
  ASSERT_TRUE(ours->Write(0, page).ok());
  for (const fs::path& file : BlockFiles()) {
    if (file != their_file) fs::copy_file(their_file, file, fs::copy_options::overwrite_existing);
  }
  EXPECT_THAT(ours->Read(0, page).ToString(), HasSubstr("another replica's fingerprint"));
}

TEST_F(Tiers, AnUnusableFolderOrBudgetIsRefusedAtStart) {
  const MemoryPlan plan = *PlanMemory(backend_, memory_);
  EngineOptions options = options_;
  options.tiers.disk_folder = "CMakeLists.txt/kv";
  EXPECT_THAT(Engine::Start(backend_, plan, options).status().ToString(),
              HasSubstr("cannot create the KV folder CMakeLists.txt/kv"));
  options.tiers.host_bytes = 100;
  EXPECT_THAT(Engine::Start(backend_, plan, options).status().ToString(),
              HasSubstr("hold a page of 512"));
}

}  // namespace
}  // namespace parley
