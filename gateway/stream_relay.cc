#include "gateway/stream_relay.h"

#include <memory>
#include <utility>

#include "gateway/upstream.h"

namespace parley {
namespace {

// Writes one piece at a time, and remembers what it has delivered.
class StreamRelay final : public grpc::ServerWriteReactor<v1::GenerateResponse>,
                          public Relay,
                          private Upstream::Reader {
 public:
  StreamRelay(const RelayEnvironment& environment, grpc::CallbackServerContext* client,
              RelayPlan plan, v1::GenerateRequest request)
      : Relay(environment, client, std::move(plan), NamesOf(request, "GenerateStream")),
        request_(std::move(request)) {}

 private:
  void Send(v1::Inference::Stub& stub, grpc::ClientContext* context) override {
    Upstream::Reader& reader = *this;
    const auto upstream = upstream_ = std::make_shared<Upstream>(reader, *context, link().feed());
    upstream->Start(stub, request_);
  }

  void OnPiece(const v1::GenerateResponse& piece) override {
    v1::Resume& delivered = *request_.mutable_resume();
    if (!begun_) KeepToTheseWeights(delivered);
    begun_ = true;
    delivered.mutable_token_ids()->MergeFrom(piece.token_ids());
    delivered.mutable_logprobs()->MergeFrom(piece.logprobs());
    delivered.mutable_top_logprobs()->MergeFrom(piece.top_logprobs());
    whole_ = piece.finish_reason() != v1::FINISH_REASON_UNSPECIFIED;
    call().NoteTokens(piece.token_ids_size());
    if (whole_) call().NoteReply(piece);
    StartWrite(&piece);
  }

  void OnWriteDone(bool ok) override {
    if (!ok) {
      whole_ = false;
      Cancel();
    }
    const std::shared_ptr<Upstream> upstream = upstream_;  // It may outlive the relay.
    upstream->Next(ok);
  }

  void OnUpstreamEnd(const grpc::Status& status) override {
    // Once the last piece is out, the reply is whole whatever becomes of the replica.
    OnAttemptEnd(whole_ ? grpc::Status::OK : status);
  }

  void Reply(const grpc::Status& status) override { Finish(status); }
  void OnCancel() override { Cancel(); }
  void OnDone() override { delete this; }

  v1::GenerateRequest request_;  // Its `resume` grows with each piece.
  std::shared_ptr<Upstream> upstream_;
  bool begun_ = false;
  bool whole_ = false;
};

}  // namespace

grpc::ServerWriteReactor<v1::GenerateResponse>* RelayStream(const RelayEnvironment& environment,
                                                            grpc::CallbackServerContext* client,
                                                            RelayPlan plan,
                                                            v1::GenerateRequest request) {
  auto* relay = new StreamRelay(environment, client, std::move(plan), std::move(request));
  relay->Start();
  return relay;
}

}  // namespace parley
