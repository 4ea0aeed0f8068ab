#pragma once

#include "worker/model/adapters/adapter_set.h"
#include "worker/model/weight_source.h"

namespace parley {

// For each rank, what it must read of a matrix: little more than a Sharder will keep of it.
std::vector<Window> WindowsOf(const ModelConfig& config, const AdapterSet& adapters,
                              const WeightSource& source, const Module& module, int ranks);

}  // namespace parley
