#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/model/decoder.h"

namespace parley {

// A decoder's input operations, with a table whose row i is that of tokens[i].
std::vector<Op> CutToTokens(std::vector<Op> input_ops, std::span<const int32_t> tokens);

// Passes one short sequence through a model on the CPU, with one layer in memory at a time. So it
// can run a model of any size beside the one being served, and show what each layer does.
class LayerwiseRun {
 public:
  LayerwiseRun(Decoder& decoder, std::span<const int32_t> tokens)
      : decoder_(decoder), tokens_(tokens.begin(), tokens.end()) {}

  // In this order. RunLayer returns the operations that it ran.
  absl::Status RunInput();
  absl::StatusOr<std::vector<Op>> RunLayer(int layer);
  absl::StatusOr<std::vector<float>> RunOutput();  // The logits, [tokens, vocabulary].

  const std::vector<float>& residual() const { return residual_; }  // [tokens, hidden_size]

 private:
  struct Stage {
    std::unique_ptr<Backend> backend;
    DecoderBuffers buffers;
  };

  absl::StatusOr<Stage> OpenStage() const;
  absl::Status Run(const Stage& stage, std::span<const Op> ops, bool with_logits);

  Decoder& decoder_;
  std::vector<int32_t> tokens_;  // After RunInput, the rows' own numbers.
  std::vector<float> residual_;
};

}  // namespace parley
