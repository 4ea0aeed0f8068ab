#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <functional>
#include <numeric>

#include "absl/time/clock.h"
#include "common/random_id.h"
#include "common/rpc_channel.h"
#include "gateway/upstream.h"
#include "gtest/gtest.h"
#include "worker/feed/feed_service.h"

namespace parley {
namespace {

std::vector<int> UpTo(int count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

// Answers with the tokens 0, 1, 2, ..., one a piece, each with the request's prompt as its text.
class CountingReplica final : public v1::Inference::CallbackService {
 public:
  explicit CountingReplica(const FeedService& feeds) : feeds_(feeds) {}

  std::atomic<int> fed = 0;
  std::function<void()> before_last = [] {};

 private:
  class Reply final : public grpc::ServerWriteReactor<v1::GenerateResponse> {
   public:
    Reply(CountingReplica& replica, grpc::CallbackServerContext& call,
          const v1::GenerateRequest& request)
        : replica_(replica), inlet_(replica.feeds_, call), request_(request) {}

    void OnWriteDone(bool ok) override {
      if (!ok) return Finish(grpc::Status::CANCELLED);
      while (true) {
        piece_.set_text(request_.prompt());
        piece_.mutable_token_ids()->Clear();
        piece_.add_token_ids(next_++);
        const bool last = next_ == request_.max_new_tokens();
        if (last) {
          replica_.before_last();
          piece_.set_finish_reason(v1::FINISH_REASON_LENGTH);
        }
        if (!inlet_.Offer(piece_)) {
          return last ? StartWriteAndFinish(&piece_, {}, grpc::Status::OK) : StartWrite(&piece_);
        }
        ++replica_.fed;
      }
    }
    void OnDone() override { delete this; }

   private:
    CountingReplica& replica_;
    FeedInlet inlet_;
    const v1::GenerateRequest& request_;
    v1::GenerateResponse piece_;
    int next_ = 0;
  };

  grpc::ServerWriteReactor<v1::GenerateResponse>* GenerateStream(
      grpc::CallbackServerContext* call, const v1::GenerateRequest* request) override {
    auto* reply = new Reply(*this, *call, *request);
    reply->OnWriteDone(true);
    return reply;
  }

  const FeedService& feeds_;
};

// Takes each piece on the test's thread.
class Client final : public Upstream::Reader {
 public:
  Client(v1::Inference::Stub& stub, const std::shared_ptr<FeedReader>& feed, int length,
         int text_bytes = 1)
      : upstream_(std::make_shared<Upstream>(*this, context_, feed)) {
    request_.set_max_new_tokens(length);
    request_.set_prompt(std::string(text_bytes, 'a'));
    upstream_->Start(stub, request_);
  }

  grpc::Status Read(size_t most = SIZE_MAX) {
    const auto has_news = [this] { return piece_ != nullptr || status_.has_value(); };
    while (true) {
      {
        const absl::MutexLock lock(&mu_, absl::Condition(&has_news));
        if (status_) return *status_;
        tokens.push_back(std::exchange(piece_, nullptr)->token_ids(0));
      }
      if (tokens.size() == most) context_.TryCancel();
      upstream_->Next(tokens.size() < most);
    }
  }

  std::vector<int> tokens;

 private:
  void OnPiece(const v1::GenerateResponse& piece) override {
    const absl::MutexLock lock(&mu_);
    piece_ = &piece;
  }
  void OnUpstreamEnd(const grpc::Status& status) override {
    const absl::MutexLock lock(&mu_);
    status_ = status;
  }

  grpc::ClientContext context_;
  v1::GenerateRequest request_;
  const std::shared_ptr<Upstream> upstream_;
  absl::Mutex mu_;
  const v1::GenerateResponse* piece_ = nullptr;
  std::optional<grpc::Status> status_;
};

class Ignorer final : public FeedReader::Listener {
  void Keep(std::string /*piece*/) override {}
  void OnKept() override {}
  void OnFeedEnd() override {}
};

class Feeds : public testing::Test {
 protected:
  Feeds() {
    const std::string address = "unix-abstract:parley-" + RandomId();
    grpc::ServerBuilder builder;
    builder.AddListeningPort(address, grpc::InsecureServerCredentials());
    server_ = builder.RegisterService(&replica_).RegisterService(&service_).BuildAndStart();
    const auto channel = OpenChannel(*Address::Parse(address));
    stub_ = v1::Inference::NewStub(channel);
    feed_ = FeedReader::Open(channel, "");
    for (grpc::ClientContext call; !feed_->Join(call, std::make_shared<Ignorer>());) {
      absl::SleepFor(absl::Milliseconds(1));
    }
  }
  ~Feeds() override {
    CloseFeed();
    server_->Shutdown();
  }

  void CloseFeed() {
    feed_->Close();
    while (!feed_->ended()) absl::SleepFor(absl::Milliseconds(1));
  }

  const ServerFlags flags_;
  const std::unique_ptr<Guard> guard_ = *Guard::Create(flags_, Guard::Role::kWorker);
  FeedService service_{*guard_};
  CountingReplica replica_{service_};
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<v1::Inference::Stub> stub_;
  std::shared_ptr<FeedReader> feed_;
};

TEST_F(Feeds, AllButTheLastPieceOfEachReplyComeByTheFeedInOrder) {
  std::deque<Client> clients;
  for (int length = 1; length <= 50; ++length) clients.emplace_back(*stub_, feed_, length);
  for (int length = 50; length >= 1; --length) {
    EXPECT_TRUE(clients[length - 1].Read().ok());
    EXPECT_EQ(clients[length - 1].tokens, UpTo(length));
  }
  EXPECT_EQ(replica_.fed, 49 * 50 / 2);
}

TEST_F(Feeds, ALongReplyGoesOnByItsOwnCall) {
  Client client(*stub_, feed_, 200, /*text_bytes=*/1000);
  EXPECT_TRUE(client.Read().ok());
  EXPECT_EQ(client.tokens, UpTo(200));
  EXPECT_EQ(replica_.fed, 65);
}

TEST_F(Feeds, AReplyNeedsNoFeed) {
  CloseFeed();
  for (const auto& feed : {feed_, std::shared_ptr<FeedReader>()}) {
    Client client(*stub_, feed, 20);
    EXPECT_TRUE(client.Read().ok());
    EXPECT_EQ(client.tokens, UpTo(20));
  }
  EXPECT_EQ(replica_.fed, 0);
}

TEST_F(Feeds, ABrokenFeedNeverLeavesAGap) {
  replica_.before_last = [&] { feed_->Close(); };
  Client client(*stub_, feed_, 5000);
  const grpc::Status status = client.Read();
  EXPECT_EQ(client.tokens, UpTo(client.tokens.size()));
  EXPECT_EQ(status.error_code(), client.tokens.size() == 5000 ? grpc::OK : grpc::UNAVAILABLE);
}

TEST_F(Feeds, AReaderMayLeaveAtAnyPiece) {
  for (const int most : {1, 64, 65, 66, 100}) {
    Client client(*stub_, feed_, 100, /*text_bytes=*/1000);
    client.Read(most);
    EXPECT_EQ(client.tokens, UpTo(most));
  }
}

}  // namespace
}  // namespace parley
