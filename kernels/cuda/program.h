#pragma once

#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "kernels/cuda/attention.h"
#include "kernels/cuda/linear.h"
#include "kernels/cuda/output_order.h"
#include "kernels/cuda/ranks.h"
#include "kernels/cuda/rows.h"
#include "kernels/cuda/sampler.h"
#include "kernels/cuda/shortlist.h"

namespace parley::cuda {

// A model as a list of kernels.
struct Program {
  using Kernel = std::variant<EmbedArgs, PrepareArgs, LinearArgs, WideHeadArgs, AttentionArgs,
                              Routing, ShortlistArgs, SumRanksArgs, GatherLogitsArgs>;

  // One of the two is set, by the buffer's type.
  struct Buffer {
    FloatRows floats;
    TiledRows tiled;
  };

  // Where a LinearOp's adapters go.
  struct Product {
    size_t prepare = 0;  // Among the kernels. Its LinearArgs come next.
    OutputOrder order;
  };

  void BindPool(uint8_t* pool);

  // Queues the step's kernels. With no samples, it stops before the logits. Unless a row is
  // `adapted`, it leaves out all work for adapters.
  absl::Status Launch(Step step, bool adapted) const;
  // Queues the end of a step. Launch does that itself unless the step is masked.
  absl::Status LaunchSampler(Step step) const;

  bool HasRoughHead(bool adapted) const;

  const Buffer& buffer(BufferId id) const { return buffers[static_cast<int>(id)]; }

  bool portable = false;
  std::vector<Buffer> buffers;
  std::vector<Kernel> kernels;
  size_t kernels_before_logits = 0;
  size_t last_attention = 0;
  std::vector<GatherArgs> gathers;  // Of all that the kernels after the last attention read.
  std::vector<Product> products;
  size_t head = 0;
  // Stands in for the output head where the step allows. All but the first need the masks.
  std::vector<Kernel> rough_head;
  SamplerArgs sampler;
  unsigned long long* clipped_kv_values = nullptr;
};

}  // namespace parley::cuda
