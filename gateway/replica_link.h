#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "common/access/guard.h"
#include "common/address.h"
#include "common/rpc_channel.h"
#include "gateway/placement.h"
#include "parley/v1/inference.grpc.pb.h"

namespace parley {

class FeedReader;

// The connection to one replica, and what is known of it: readiness from a health watch, the rest
// from GetStatus. Thread-safe, and nothing here blocks.
class ReplicaLink : public std::enable_shared_from_this<ReplicaLink> {
 public:
  struct View {
    // Its last report, kept while it is away. Empty if it has never answered.
    std::shared_ptr<const v1::Replica> report;
    v1::ReplicaState state;
    Candidate candidate;
  };

  ReplicaLink(const Address& address, const ChannelOptions& options, const Guard& guard);
  ~ReplicaLink();

  const std::string& address() const { return address_; }
  v1::Inference::Stub& stub() { return stub_; }
  std::shared_ptr<FeedReader> feed() const;  // May be null.

  View Look() const;
  v1::Replica Describe() const;

  // Keeps the watch open and the report recent. Call it often.
  void Refresh();
  // Asks for a new report. `done` runs when it has come or failed, perhaps within this call.
  void Poll(std::function<void()> done = nullptr);
  // Ends the watch for good. Calls that are running go on.
  void Retire();

  // A call's connection broke. Another process may answer here next, so nothing more is sent until
  // there is a new report.
  void MarkLost(const std::string& reason);
  // Whether it gave up its readiness before it went, as a draining replica does.
  bool Withdrew() const;

  // Counts the generations that this gateway has there.
  void AddLoad(int change) { own_load_ += change; }

 private:
  class Watch;

  void OnHealth(bool serving);
  void OnWatchEnd(const std::string& reason);
  void OnReport(int64_t poll, int own_load_before, v1::Replica report);
  void OnRefusal(const std::string& reason);
  void KeepFeedOpen() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  v1::ReplicaState State() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const Guard& guard_;
  const std::string address_;
  const uint64_t identity_;
  const std::shared_ptr<grpc::ChannelInterface> channel_;
  v1::Inference::Stub stub_;
  std::atomic<int> own_load_ = 0;

  mutable absl::Mutex mu_;
  std::shared_ptr<grpc::ClientContext> watch_ ABSL_GUARDED_BY(mu_);
  std::shared_ptr<FeedReader> feed_ ABSL_GUARDED_BY(mu_);
  absl::Time feed_opened_ ABSL_GUARDED_BY(mu_) = absl::InfinitePast();
  bool retired_ ABSL_GUARDED_BY(mu_) = false;
  bool connected_ ABSL_GUARDED_BY(mu_) = false;  // The watch has had an answer.
  bool serving_ ABSL_GUARDED_BY(mu_) = false;
  bool withdrew_ ABSL_GUARDED_BY(mu_) = false;
  bool refuses_us_ ABSL_GUARDED_BY(mu_) = false;  // It does not take this gateway's secret.
  std::shared_ptr<const v1::Replica> report_ ABSL_GUARDED_BY(mu_);
  bool report_is_current_ ABSL_GUARDED_BY(mu_) = false;
  int others_load_ ABSL_GUARDED_BY(mu_) = 0;  // From other gateways, at the last report.
  int64_t polls_sent_ ABSL_GUARDED_BY(mu_) = 0;
  int64_t stale_through_ ABSL_GUARDED_BY(mu_) = 0;  // Answers to polls up to this are ignored.
  absl::Time last_poll_ ABSL_GUARDED_BY(mu_) = absl::InfinitePast();
  std::string lost_reason_ ABSL_GUARDED_BY(mu_) = "it has not answered yet";
};

}  // namespace parley
