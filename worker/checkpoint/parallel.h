#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "worker/checkpoint/module.h"

namespace parley {

// Cuts [0, count) at multiples of `step`, and runs the pieces on the threads that loading uses.
// `task` must not call it again.
void ForEachRange(int64_t count, int64_t step,
                  absl::FunctionRef<void(int64_t begin, int64_t end)> task);

// The same for each of `spans`, cut every `step` from its first.
inline void ForEachRange(const std::vector<Span>& spans, int64_t step,
                         absl::FunctionRef<void(int64_t begin, int64_t end)> task) {
  for (const Span span : spans) {
    ForEachRange(span.size(), step,
                 [&](int64_t begin, int64_t end) { task(span.first + begin, span.first + end); });
  }
}

// Has the kernel provide the pages of fresh memory now, in parallel. One thread that touches
// gigabytes for the first time takes longer than all of the arithmetic of loading.
void Prefault(void* memory, size_t bytes);

// Resizes a large vector whose contents are about to be overwritten.
template <typename T>
void ResizeForOverwrite(std::vector<T>& values, size_t size) {
  if (size > values.capacity()) {
    values = std::vector<T>();
    values.reserve(size);
    Prefault(values.data(), size * sizeof(T));
  }
  values.resize(size);
}

}  // namespace parley
