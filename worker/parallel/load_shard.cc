#include "worker/parallel/load_shard.h"

#include <algorithm>
#include <fstream>
#include <map>

#include "common/status.h"
#include "worker/parallel/windows.h"
#include "worker/parallel/wire.h"

namespace parley {
namespace {

absl::Status ReadOnlyOwnPart(RankGroup& group, const ModelConfig& config,
                             const AdapterSet& adapters, WeightSource& source) {
  std::string machine;
  if (!std::getline(std::ifstream("/proc/sys/kernel/random/boot_id"), machine)) {
    return absl::FailedPreconditionError("cannot read /proc/sys/kernel/random/boot_id");
  }
  ASSIGN_OR_RETURN(const std::vector<std::string> files, group.Gather(machine + source.Identity()));
  const std::vector<int> checkers = ChooseCheckers(files);
  std::vector<int> checked;
  for (int rank = 0; rank < group.size(); ++rank) {
    if (checkers[rank] == group.rank()) checked.push_back(rank);
  }
  source.ReadOnlyWindows(group.rank(), checked, [&](const Module& module) {
    return WindowsOf(config, adapters, source, module, group.size());
  });
  return absl::OkStatus();
}

absl::Status Differs(int rank, int from) {
  return Error(absl::StatusCode::kFailedPrecondition,
               "rank %d has another checkpoint than rank %d, or loads it with other flags", rank,
               from);
}

// Gives the model every rank's digest of its own part, and holds each against its checker's.
absl::Status JoinDigests(RankGroup& group, LoadedModel& model) {
  struct Claim {
    PartDigest part;
    int rank = 0;
    int hashed_by = 0;
  };
  std::vector<Claim> own;
  own.reserve(model.matrices.size());
  for (const auto& [rank, part] : model.matrices) own.push_back({part, rank, group.rank()});
  ASSIGN_OR_RETURN(const auto rests, group.Gather(model.fingerprint_but_matrices));
  ASSIGN_OR_RETURN(const auto messages, group.Gather(wire::Encode(own)));
  if (group.rank() > 0) return absl::OkStatus();
  for (int rank = 1; rank < group.size(); ++rank) {
    if (rests[rank] != rests[0]) return Differs(rank, 0);
  }
  std::map<int, Claim> first;
  for (const std::string& message : messages) {
    for (const Claim& claim : wire::Reader(message).Take<std::vector<Claim>>()) {
      const Claim& known = first.try_emplace(claim.rank, claim).first->second;
      if (known.part != claim.part) return Differs(claim.hashed_by, known.hashed_by);
      model.matrices[claim.rank] = claim.part;
    }
  }
  return absl::OkStatus();
}

}  // namespace

std::vector<int> ChooseCheckers(const std::vector<std::string>& files) {
  std::vector<std::vector<int>> copies;  // The ranks of each.
  std::vector<int> checkers(files.size(), -1);
  for (int rank = 0; rank < std::ssize(files); ++rank) {
    auto copy = std::ranges::find_if(
        copies, [&](const auto& ranks) { return files[ranks[0]] == files[rank]; });
    if (copy == copies.end()) copy = copies.emplace(copy);
    if (copy != copies.begin()) checkers[rank] = copy[-1][copy->size() % copy[-1].size()];
    copy->push_back(rank);
  }
  return checkers;
}

absl::StatusOr<LoadedModel> LoadShard(const std::filesystem::path& folder, LoadOptions options,
                                      ShardBackend& backend) {
  RankGroup& group = backend.group();
  if (options.fp8_kv) {
    options.fp8_kv->open = [&group](const BackendOptions& on) { return OpenShard(group, on); };
  }
  ASSIGN_OR_RETURN(LoadedModel model, LoadModel(folder, options, backend,
                                                std::bind_front(ReadOnlyOwnPart, std::ref(group))));
  std::string adapters = "[";
  for (const LoadedAdapter& adapter : model.adapters) adapters += " " + adapter.fingerprint;
  RETURN_IF_ERROR(group.Agree("their adapters", adapters + " ]"));
  RETURN_IF_ERROR(JoinDigests(group, model));
  return model;
}

}  // namespace parley
