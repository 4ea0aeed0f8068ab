#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <ostream>
#include <vector>

#include "kernels/backend.h"
#include "tests/kernels/comparison.h"
#include "tests/kernels/random_model.h"

namespace parley {

// Ends the test, but not the program, with the status's message.
void Require(const absl::Status& status);

template <typename T>
T Require(absl::StatusOr<T> value) {
  Require(value.status());
  return *std::move(value);
}

inline namespace test {

struct Sequence {
  std::vector<int32_t> tokens;
  std::vector<int32_t> pages;
  std::vector<int32_t> hidden_from;  // Empty, or one for each token.
  int computed = 0;
  int32_t adapter = -1;

  int left() const { return static_cast<int>(tokens.size()) - computed; }
};

}  // namespace test

// Makes sequences whose pages are scattered over a pool, and never shared. They use the first
// adapter, if the model has any.
class SequenceMaker {
 public:
  SequenceMaker(const TestModel& model, uint64_t seed);

  Sequence Make(std::vector<int32_t> tokens);
  Sequence MakeRandom(int length) { return Make(random_.Integers(length, vocab_size_)); }
  // Hides about half of the keys, some from the next position and some from a later one.
  void HideKeys(Sequence& sequence);

 private:
  Random random_;
  int vocab_size_;
  int32_t adapter_;
  std::vector<int32_t> free_pages_;
};

// Adds the sequence's next rows to the plan, and returns the first one's index.
int AddChunk(StepPlan& plan, Sequence& sequence, int num_rows);

// Adds a copy of `request` for each row of the plan's last chunk.
void SampleLastChunk(StepPlan& plan, SampleRequest request = {});

// A back end with a model loaded. Its pages start full of NaN.
class Runner {
 public:
  Runner(std::unique_ptr<Backend> backend, const TestModel& model);

  Backend& backend() { return *backend_; }
  std::vector<SampleResult> Run(const StepPlan& plan);
  Matrix Read(BufferId buffer, int rows);
  Matrix ReadLogits(int rows);

 private:
  std::unique_ptr<Backend> backend_;
};

// Where the back end under test has no FP8 products, the reference keeps 16-bit activations too.
Runner LoadReference(const TestModel& model);

inline namespace test {

// kCpu has the best instruction set of this processor.
enum class Target { kCpu, kCpuAvx512, kCpuAvx2, kCpuPortable, kCuda, kCudaPortable };

}  // namespace test

// Names the last part of a test's name.
void PrintTo(Target target, std::ostream* stream);

// Each test runs on every back end, as
// Backends/KernelTest.NAME/{cpu,cpu_portable,cuda,cuda_portable}.
class KernelTest : public testing::TestWithParam<Target> {
 protected:
  void SetUp() override;

  static std::unique_ptr<Backend> Open();
  static Runner Load(const TestModel& model) { return {Open(), model}; }
};

}  // namespace parley
