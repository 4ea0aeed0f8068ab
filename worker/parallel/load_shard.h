#pragma once

#include "worker/model/loader.h"
#include "worker/parallel/shard_backend.h"

namespace parley {

// `files` names each rank's copy of the checkpoint. Returns, for each rank, the one that hashes its
// part again in another copy, or -1 for those that have rank 0's very files. The ranks of each copy
// share the checking of the next copy's.
std::vector<int> ChooseCheckers(const std::vector<std::string>& files);

// LoadModel for one rank, which reads little more of the files than its part. Every rank calls it.
// It fails on rank 0 unless they hold the same checkpoint.
absl::StatusOr<LoadedModel> LoadShard(const std::filesystem::path& folder, LoadOptions options,
                                      ShardBackend& backend);

}  // namespace parley
