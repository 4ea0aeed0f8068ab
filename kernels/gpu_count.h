#pragma once

namespace parley {

// The GPUs that have a file in /dev, whatever CUDA_VISIBLE_DEVICES says. It needs no CUDA.
int CountGpuDevices();

}  // namespace parley
