// Launchers for the CUDA kernels.
#pragma once

#include "common/stream.h"
#include "covariance/problem.h"

namespace lowshot::cuda {

Index covariance_workspace(const covariance::Shape& shape, Index pairs, int device);

template <class T>
void covariance_forward(const covariance::Forward<T>& problem, char* workspace, Stream stream);

template <class T>
void covariance_backward(const covariance::Backward<T>& problem, Stream stream);

}  // namespace lowshot::cuda
