// Runs the CUDA kernels' source on CPU threads, with a thread for each GPU thread of one block.
//
// usage: simulator WARPS SHARED_BYTES SKIPPED_BARRIER FILE
// FILE holds the arguments of one call, as tests/gpu/simulated.py writes them, and gets its results.
// A forward call prints how many rows the last block's eigensolver reduced.
#include <algorithm>
#include <atomic>
#include <barrier>
#include <cstring>
#include <fstream>
#include <iostream>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "covariance/team.h"

using namespace lowshot;
using namespace lowshot::covariance;

struct Block {
  struct Lane {
    std::atomic<long> round{0};
    std::atomic<double> offered[2];
  };
  int size;
  long skipped_barrier;
  std::barrier<> barrier{size};
  std::vector<Lane> lanes = std::vector<Lane>(size);
  std::vector<double> per_warp = std::vector<double>(size / WARP);
};

struct Threads {
  static constexpr int kWarp = WARP;
  Block* block;
  int number;
  long barriers = 0;

  int rank() const { return number; }
  int size() const { return block->size; }
  double* scratch() const { return block->per_warp.data(); }
  void sync() {
    if (++barriers != block->skipped_barrier) block->barrier.arrive_and_wait();
  }

  // A shuffle orders no memory. So this uses relaxed atomics and fences, which ThreadSanitizer does not count.
  template <class Combine>
  double warp_combine(double value, Combine combine) const {
    constexpr auto relaxed = std::memory_order_relaxed;
    Block::Lane *mine = &block->lanes[number], *warp = mine - number % kWarp;
    const long round = mine->round.load(relaxed) + 1;
    mine->offered[round % 2].store(value, relaxed);
    std::atomic_thread_fence(std::memory_order_release);
    mine->round.store(round, relaxed);
    for (int lane = 0; lane < kWarp; ++lane) {
      while (warp[lane].round.load(relaxed) < round) std::this_thread::yield();
      std::atomic_thread_fence(std::memory_order_acquire);
      const double offered = warp[lane].offered[round % 2].load(relaxed);
      value = lane ? combine(value, offered) : offered;
    }
    return value;
  }
};

// Each field is its length in bytes and then those bytes, in an allocation of its own. An empty one is null.
struct Call {
  std::vector<std::vector<char>> fields;
  std::size_t next = 0;

  explicit Call(std::istream& file) {
    for (Index bytes; file.read(reinterpret_cast<char*>(&bytes), sizeof bytes);)
      file.read(fields.emplace_back(bytes).data(), bytes);
  }
  template <class T>
  T* array() {
    return reinterpret_cast<T*>(fields[next++].data());
  }
  Index integer() { return *array<Index>(); }
  Shape shape() { return {int(integer()), int(integer()), int(integer()), int(integer()), bool(integer())}; }
  template <class T>
  Side<T> side() {
    return {array<T>(), array<bool>(), array<Index>(), integer()};
  }
};

template <class Body>
void launch(int blocks, int size, long skipped_barrier, Body body) {
  for (int number = 0; number < blocks; ++number) {
    Block block{size, skipped_barrier};
    std::vector<std::jthread> threads;
    for (int rank = 0; rank < size; ++rank) threads.emplace_back([&, rank] { body(Threads{&block, rank}, number); });
  }
}

template <class T>
void run(Call& call, bool forward, int size, Index shared_bytes, long skipped_barrier) {
  constexpr int kBlocks = 2;  // fewer than most calls have pairs, so that blocks reuse their buffers
  if (forward) {
    const Forward<T> problem{call.shape(),          call.side<T>(),  call.side<T>(), call.integer(),
                             *call.array<double>(), call.array<T>(), call.array<T>()};
    const TeamPlan plan(problem.shape, problem.pairs, shared_bytes, kBlocks);
    // All bits set is NaN, so that a read of memory that was never written shows.
    std::vector<char> shared(plan.shared_bytes, -1), global(plan.blocks * plan.global_bytes, -1);
    launch(plan.blocks, size, skipped_barrier, [&](Threads threads, int block) {
      forward_block(threads, problem, plan.workspace(problem.shape, global.data(), shared.data(), block), block,
                    plan.blocks);
    });
    const Workspace last = plan.workspace(problem.shape, global.data(), shared.data(), plan.blocks - 1);
    const double* diagonal = last.solver.diagonal;
    std::cout << std::count_if(diagonal, diagonal + last.size, [](double entry) { return !std::isnan(entry); });
  } else {
    const Backward<T> problem{call.shape(),    bool(call.integer()), call.array<T>(),
                              call.array<T>(), call.array<Index>(),  call.array<Index>(),
                              call.integer(),  call.integer(),       call.array<T>()};
    launch(kBlocks, size, 0, [&](Threads threads, int block) { backward_block(threads, problem, block, kBlocks); });
  }
}

int main(int, char** arguments) {
  std::ifstream in(arguments[4], std::ios::binary);
  Call call(in);
  const bool forward = call.integer(), is_double = call.integer();
  (is_double ? run<double> : run<float>)(call, forward, WARP * std::stoi(arguments[1]), std::stol(arguments[2]),
                                         std::stol(arguments[3]));
  std::ofstream out(arguments[4], std::ios::binary);
  for (const auto& field : call.fields) out.write(field.data(), field.size());
}
