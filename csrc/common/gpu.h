// All that kernels use of CUDA itself. The tests' simulator has its own copy of this file.
//
// A kernel is a struct with `blocks()` and a call operator that takes a block's number.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>

#include "common/base.h"
#include "common/stream.h"

namespace lowshot::cuda {

constexpr int kWarp = 32;
constexpr int kBlockThreads = 256;

// Blackwell's compiler keeps more addresses in registers, so loops that are unrolled elsewhere would spill.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000
constexpr bool kTightOnRegisters = true;
#else
constexpr bool kTightOnRegisters = false;
#endif

using Half = __half;
LOWSHOT_KERNEL Half to_half(float value) { return __float2half_rn(value); }
LOWSHOT_KERNEL float to_float(Half value) { return __half2float(value); }

LOWSHOT_KERNEL int thread_rank() { return threadIdx.x; }
LOWSHOT_KERNEL void sync_block() { __syncthreads(); }
LOWSHOT_KERNEL void sync_warp() { __syncwarp(); }

// Every lane of the warp must call these three.
LOWSHOT_KERNEL unsigned ballot(bool vote) { return __ballot_sync(~0u, vote); }
template <class T>
LOWSHOT_KERNEL T shuffle(T value, int lane) {
  return __shfl_sync(~0u, value, lane);
}
template <class T>
LOWSHOT_KERNEL T shuffle_xor(T value, int distance) {
  return __shfl_xor_sync(~0u, value, distance);
}

LOWSHOT_KERNEL int bit_count(unsigned bits) { return __popc(bits); }
LOWSHOT_KERNEL int lowest_bit(unsigned bits) { return __ffs(bits) - 1; }

// One instruction, accurate to two units in the last place. Results too small to be normal become zero.
LOWSHOT_KERNEL float power_of_two(float exponent) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
}
LOWSHOT_KERNEL double power_of_two(double exponent) { return exp2(exponent); }

template <class T>
LOWSHOT_KERNEL void atomic_add(T* to, T value) {
  atomicAdd(to, value);
}
LOWSHOT_KERNEL void atomic_max(int* to, int value) { atomicMax(to, value); }

// For arrays that no thread writes during the launch. Such loads may be moved ahead of stores.
template <class T>
LOWSHOT_KERNEL T read_only(const T* from) {
  return __ldg(from);
}

LOWSHOT_KERNEL char* shared_memory() {
  extern __shared__ __align__(64) char shared[];
  return shared;
}

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clearing the error keeps the next launch from being blamed.
  throw std::runtime_error(std::string("CUDA could not ") + action + ": " + cudaGetErrorString(status));
}

// Makes a device current for as long as it lives.
class OnDevice {
 public:
  explicit OnDevice(int device) : wanted(device) {
    check(cudaGetDevice(&previous), "select the device");
    if (previous != wanted) check(cudaSetDevice(wanted), "select the device");
  }
  ~OnDevice() {
    if (previous != wanted) cudaSetDevice(previous);
  }

 private:
  int wanted, previous = 0;
};

template <class Kernel>
__global__ void __launch_bounds__(kBlockThreads, 2) run_kernel(const __grid_constant__ Kernel kernel) {
  kernel(Index(blockIdx.x));
}

template <class Kernel>
void launch(const Kernel& kernel, Stream stream, Index shared_bytes = 0) {
  const Index blocks = kernel.blocks();
  if (blocks == 0) return;
  if (blocks > INT32_MAX)
    throw std::length_error("the input is too large for one CUDA launch; pass fewer episodes at a time");
  const OnDevice selected(stream.device);
  run_kernel<<<unsigned(blocks), kBlockThreads, shared_bytes, cudaStream_t(stream.handle)>>>(kernel);
  check(cudaGetLastError(), "launch a kernel");
}

}  // namespace lowshot::cuda
