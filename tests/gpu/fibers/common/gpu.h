// Stands in for csrc/common/gpu.h, so that the prototype kernels and their launchers run on the CPU.
//
// Each thread of a block is a fiber, which runs until it has to wait for its warp or its block.
// Threads and blocks take turns in an order that flips at each launch, so that a missing barrier
// shows as a wrong result. Shared memory starts as NaN.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <cstring>
#include <functional>
#include <stdexcept>
#include <vector>

#include "common/base.h"
#include "common/stream.h"

namespace lowshot::cuda {

using std::fabs, std::fmax, std::fmin, std::ilogb, std::ldexp, std::log1p;

constexpr int kWarp = 32;
constexpr int kBlockThreads = 256;
constexpr bool kTightOnRegisters = false;

using Half = _Float16;
inline Half to_half(float value) { return Half(value); }
inline float to_float(Half value) { return float(value); }

class Simulator {
 public:
  static constexpr Index kMaxShared = 48 << 10;
  long launches = 0;
  int rank = 0;
  std::vector<char> shared;

  void launch(Index blocks, Index shared_bytes, std::function<void(Index)> body) {
    if (shared_bytes > kMaxShared) throw std::runtime_error("a launch asks for too much shared memory");
    const bool backwards = ++launches % 2;
    for (Index turn = 0; turn < blocks; ++turn) {
      shared.assign(shared_bytes + kGuard, -1);
      work = [&] { body(backwards ? blocks - 1 - turn : turn); };
      run_block(backwards);
      for (Index i = 0; i < kGuard; ++i)
        if (shared[shared_bytes + i] != -1) throw std::runtime_error("a kernel wrote past its shared memory");
    }
  }

  void sync_block() { pause(State::at_block_barrier); }

  // Returns what each lane of this warp offered.
  const double* exchange(double value) {
    fibers[rank].offered = value;
    pause(State::at_warp_barrier);
    return exchanged;
  }

 private:
  static constexpr Index kGuard = 256, kStack = 64 << 10;
  enum class State { ready, at_warp_barrier, at_block_barrier, done };
  struct Fiber {
    jmp_buf place;
    std::vector<char> stack;
    State state;
    double offered;
  };
  Fiber fibers[kBlockThreads];
  jmp_buf scheduler;
  double exchanged[kWarp];
  std::function<void()> work;

  // Only a fiber's first start uses ucontext, whose switches each cost a system call.
  __attribute__((noinline)) void resume(int thread) {
    rank = thread;
    Fiber& fiber = fibers[thread];
    if (_setjmp(scheduler)) return;
    if (!fiber.stack.empty()) _longjmp(fiber.place, 1);
    fiber.stack.resize(kStack);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = fiber.stack.data(), .ss_flags = 0, .ss_size = kStack};
    makecontext(&context, fiber_loop, 0);
    setcontext(&context);
  }

  __attribute__((noinline)) void pause(State state) {
    fibers[rank].state = state;
    if (!_setjmp(fibers[rank].place)) _longjmp(scheduler, 1);
  }

  static void fiber_loop();

  // Runs a warp until it is done or waits for the block, and returns which.
  State run_warp(int first, bool backwards) {
    for (;;) {
      for (int turn = 0; turn < kWarp; ++turn) resume(first + (backwards ? kWarp - 1 - turn : turn));
      for (int lane = 0; lane < kWarp; ++lane) {
        if (fibers[first + lane].state != fibers[first].state)
          throw std::runtime_error("a warp's lanes wait for different things");
        exchanged[lane] = fibers[first + lane].offered;
      }
      if (fibers[first].state != State::at_warp_barrier) return fibers[first].state;
    }
  }

  void run_block(bool backwards) {
    constexpr int kWarps = kBlockThreads / kWarp;
    for (int done = 0; done < kWarps;) {
      done = 0;
      for (int turn = 0; turn < kWarps; ++turn)
        done += run_warp((backwards ? kWarps - 1 - turn : turn) * kWarp, backwards) == State::done;
      if (done % kWarps) throw std::runtime_error("some warps left while others wait for the block");
    }
  }
};

inline Simulator simulator;

inline void Simulator::fiber_loop() {
  for (;;) {
    simulator.work();
    simulator.pause(State::done);
  }
}

inline int thread_rank() { return simulator.rank; }
inline void sync_block() { simulator.sync_block(); }
inline void sync_warp() { simulator.exchange(0); }

inline unsigned ballot(bool vote) {
  const double* votes = simulator.exchange(vote);
  unsigned bits = 0;
  for (int lane = 0; lane < kWarp; ++lane) bits |= unsigned(votes[lane] != 0) << lane;
  return bits;
}
template <class T>
T shuffle(T value, int lane) {
  return T(simulator.exchange(value)[lane]);
}
template <class T>
T shuffle_xor(T value, int distance) {
  return shuffle(value, thread_rank() % kWarp ^ distance);
}

inline int bit_count(unsigned bits) { return __builtin_popcount(bits); }
inline int lowest_bit(unsigned bits) { return __builtin_ctz(bits); }

template <class T>
T power_of_two(T exponent) {
  return std::exp2(exponent);
}

template <class T>
void atomic_add(T* to, T value) {
  *to += value;
}
inline void atomic_max(int* to, int value) { *to = greater(*to, value); }

template <class T>
T read_only(const T* from) {
  return *from;
}

inline char* shared_memory() { return simulator.shared.data(); }

template <class Kernel>
void launch(const Kernel& kernel, Stream, Index shared_bytes = 0) {
  if (kernel.blocks() > 0) simulator.launch(kernel.blocks(), shared_bytes, kernel);
}

}  // namespace lowshot::cuda
