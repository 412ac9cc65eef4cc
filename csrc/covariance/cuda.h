// Launchers for the CUDA kernels. None waits for the device, and each throws if CUDA reports an error.
#pragma once

#include <string>

#include "covariance/problem.h"

namespace lowshot::cuda {

struct Stream {
  int device;
  std::uintptr_t handle;
};

// Why the kernels cannot run on this device, or an empty string.
std::string obstacle(int device);

Index covariance_workspace(const covariance::Shape& shape, Index pairs, int device);

template <class T>
void covariance_forward(const covariance::Forward<T>& problem, char* workspace, Stream stream);

template <class T>
void covariance_backward(const covariance::Backward<T>& problem, Stream stream);

}  // namespace lowshot::cuda
