// What host code knows of CUDA. No launcher waits for the device, and each throws if CUDA reports an error.
#pragma once

#include <cstdint>
#include <string>

namespace lowshot::cuda {

struct Stream {
  int device;
  std::uintptr_t handle;
};

// Why the kernels cannot run on this device, or an empty string.
std::string obstacle(int device);

}  // namespace lowshot::cuda
