#include "covariance/cuda.h"

#include <new>

#include "common/gpu.h"
#include "covariance/team.h"

namespace lowshot::cuda {
namespace {

using namespace covariance;

constexpr int kForwardThreads = 512, kBackwardThreads = 256;
constexpr int kStaticShared = 1024;  // set aside for the variables that the forward kernel declares

template <int Size>
struct Threads {
  static constexpr int kWarp = 32;
  double* per_warp;

  __device__ int rank() const { return threadIdx.x; }
  __device__ int size() const { return Size; }
  __device__ void sync() const { __syncthreads(); }
  __device__ double* scratch() const { return per_warp; }

  template <class Combine>
  __device__ double warp_combine(double value, Combine combine) const {
    for (int distance = kWarp / 2; distance > 0; distance /= 2)
      value = combine(value, __shfl_xor_sync(~0u, value, distance));
    return value;
  }
};

template <class T>
__global__ void __launch_bounds__(kForwardThreads, 1)
    forward_kernel(const __grid_constant__ Forward<T> problem, const TeamPlan plan, char* global) {
  extern __shared__ __align__(64) char shared[];
  __shared__ double per_warp[kForwardThreads / 32];
  // Its two dozen pointers would otherwise fill every thread's registers.
  __shared__ __align__(8) char workspace[sizeof(Workspace)];
  static_assert(sizeof(per_warp) + sizeof(workspace) + 64 <= kStaticShared);
  if (threadIdx.x == 0) new (workspace) Workspace(plan.workspace(problem.shape, global, shared, blockIdx.x));
  __syncthreads();
  forward_block(Threads<kForwardThreads>{per_warp}, problem, *reinterpret_cast<Workspace*>(workspace), blockIdx.x,
                gridDim.x);
}

template <class T>
__global__ void __launch_bounds__(kBackwardThreads) backward_kernel(const __grid_constant__ Backward<T> problem) {
  backward_block(Threads<kBackwardThreads>{nullptr}, problem, blockIdx.x, gridDim.x);
}

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "describe the device");
  return value;
}

TeamPlan plan_for(const Shape& shape, Index pairs, int device) {
  return {shape, pairs, attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device) - kStaticShared,
          attribute(cudaDevAttrMultiProcessorCount, device)};
}

}  // namespace

std::string obstacle(int device) {
  try {
    cudaFuncAttributes attributes;
    const OnDevice selected(device);
    check(cudaFuncGetAttributes(&attributes, forward_kernel<float>), "load lowshot's kernels");
    return "";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

Index covariance_workspace(const Shape& shape, Index pairs, int device) {
  const TeamPlan plan = plan_for(shape, pairs, device);
  return plan.blocks * plan.global_bytes;
}

template <class T>
void covariance_forward(const Forward<T>& problem, char* workspace, Stream stream) {
  if (problem.pairs == 0) return;
  const OnDevice selected(stream.device);
  const TeamPlan plan = plan_for(problem.shape, problem.pairs, stream.device);
  // Always the device's limit, so that launches from two host threads cannot lower it for each other.
  check(cudaFuncSetAttribute(forward_kernel<T>, cudaFuncAttributeMaxDynamicSharedMemorySize, int(plan.shared_capacity)),
        "reserve shared memory");
  forward_kernel<<<plan.blocks, kForwardThreads, plan.shared_bytes, cudaStream_t(stream.handle)>>>(problem, plan,
                                                                                                   workspace);
  check(cudaGetLastError(), "launch the covariance distance");
}

template <class T>
void covariance_backward(const Backward<T>& problem, Stream stream) {
  if (problem.tasks() == 0) return;
  const OnDevice selected(stream.device);
  const int blocks = int(lesser<Index>(problem.tasks(), 1 << 16));
  backward_kernel<<<blocks, kBackwardThreads, 0, cudaStream_t(stream.handle)>>>(problem);
  check(cudaGetLastError(), "launch the covariance gradient");
}

template void covariance_forward(const Forward<float>&, char*, Stream);
template void covariance_forward(const Forward<double>&, char*, Stream);
template void covariance_backward(const Backward<float>&, Stream);
template void covariance_backward(const Backward<double>&, Stream);

}  // namespace lowshot::cuda
