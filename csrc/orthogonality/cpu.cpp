#include "orthogonality/by_lags.h"
#include "orthogonality/by_products.h"
#include "orthogonality/wide_3x3.h"

namespace lowshot::LOWSHOT_ISA {
namespace {

// Picks the cheaper method from rough cycle counts, and gives each worker its buffers.
template <class T>
struct Plan {
  int group_threads;
  std::vector<ByLags<T>> by_lags;
  std::vector<ProductBuffers<T>> by_products;
  std::vector<Wide3x3<T>> wide_3x3;

  Plan(Arena& arena, const Layer& layer, int threads) {
    const Sizes kernel = layer.taps();
    const double side = layer.side(), depth = layer.depth(), taps = volume(kernel), points = volume(points_for(kernel));
    const double lane_sets = ceil_div(layer.groups, kWidth<T>), row_vectors = ceil_div(layer.side(), kWidth<T>);
    const double lag_cycles =
        lane_sets * 2.5 * side * side * depth * taps * taps + 3.0 * layer.groups * layer.group_size();
    const double transforms = (kernel[0] + kernel[1] + kernel[2]) * (2 * side * row_vectors + side * depth / kWidth<T>);
    const double product_cycles = layer.groups * (1000 + points * (200 + transforms + side * row_vectors * depth));
    threads = threads_for(2 * lesser(lag_cycles, product_cycles), threads);

    if (lag_cycles < product_cycles) {
      group_threads = int(lesser<double>(threads, lane_sets));
      for (int worker = 0; worker < group_threads; ++worker) by_lags.emplace_back(arena, layer);
      return;
    }
    const bool whole_groups = layer.groups >= 4 * threads || layer.groups % threads == 0;
    group_threads = whole_groups ? threads : 1;
    const int team = whole_groups ? 1 : threads;
    for (int worker = 0; worker < group_threads; ++worker) {
      if (Wide3x3<T>::suits(layer, team))
        wide_3x3.emplace_back(arena, layer, team);
      else
        by_products.emplace_back(arena, layer, team);
    }
  }
};

}  // namespace

template <class T>
Index penalty_workspace(const Layer& layer, int threads) {
  Arena measure;
  Plan<T>(measure, layer, threads);
  return measure.slow_used;
}

template <class T>
double penalty(const Layer& layer, const T* weight, T* gradient, char* workspace, int threads) {
  Arena arena{workspace};
  const Plan<T> plan(arena, layer, threads);
  const bool by_lags = !plan.by_lags.empty();
  const Index step = by_lags ? kWidth<T> : 1;
  const Transforms<T> transforms(plan.by_products.empty() ? Sizes{1, 1, 1} : layer.taps());
  std::vector<double> values(ceil_div(layer.groups, step));
  parallel_for(values.size(), plan.group_threads, [&](Index task, int worker) {
    const Index at = task * step * layer.group_size();
    T* out = gradient ? gradient + at : nullptr;
    if (by_lags)
      values[task] = plan.by_lags[worker].run(weight + at, out, int(lesser(step, layer.groups - task * step)));
    else if (!plan.by_products.empty())
      values[task] = ByProducts<T>(layer, transforms, plan.by_products[worker]).run(weight + at, out);
    else if constexpr (kHasWide3x3)
      values[task] = plan.wide_3x3[worker].run(weight + at, out);
  });
  return std::accumulate(values.begin(), values.end(), 0.0);
}

template Index penalty_workspace<float>(const Layer&, int);
template Index penalty_workspace<double>(const Layer&, int);
template double penalty(const Layer&, const float*, float*, char*, int);
template double penalty(const Layer&, const double*, double*, char*, int);

}  // namespace lowshot::LOWSHOT_ISA
