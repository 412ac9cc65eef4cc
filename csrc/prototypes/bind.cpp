#include "common/bind.h"

#include <algorithm>
#include <numeric>

#include "prototypes/problem.h"

namespace lowshot {
namespace {

using namespace prototypes;
using ShapeTuple = std::tuple<Index, Index, Index, Index, int>;

Index workspace_bytes(bool is_double, ShapeTuple shape, Index k, bool gradients) {
  return with_real(is_double, [&](auto real) { return LOWSHOT_DISPATCH(prototypes_workspace<decltype(real)>(from_tuple<Shape>(shape), k, gradients)); });
}

// Returns whether every label was in range. `total` gets the sum of the losses times `weight`.
bool run(bool is_double, ShapeTuple sizes, Address queries, Address prototypes, Address workspace, int head, double scale,
         Address labels, Address soft_targets, Index k, Address out, Address distances, Address nearest, Address total, Address upstream,
         double weight, Address query_gradient, Address prototype_gradient, Address scale_gradient) {
  return with_real(is_double, [&](auto real) {
    using T = decltype(real);
    Problem<T> problem{from_tuple<Shape>(sizes), Head(head), queries, prototypes, T(scale), labels, soft_targets, k, out, distances,
                       nearest, upstream, T(weight), query_gradient, prototype_gradient, scale_gradient};
    const Index rows = problem.shape.episodes * problem.shape.queries;
    std::vector<T> losses(total.value ? rows : 0);
    if (total.value) problem.out = losses.data();
    if (rows > 0) LOWSHOT_DISPATCH(prototypes_run(problem, workspace));
    if (T* sum = total) *sum = T(weight * std::accumulate(losses.begin(), losses.end(), 0.0));
    return !problem.labels || std::all_of(problem.labels, problem.labels + rows, [&](Index c) { return 0 <= c && c < problem.shape.classes; });
  });
}

bool means(bool is_double, Address in, Address labels, bool shared_labels, Index episodes, Index rows, Index classes, Index dimensions,
           Address out, bool backward, int threads) {
  return with_real(is_double, [&](auto real) {
    const Means<decltype(real)> problem{in, labels, shared_labels, episodes, rows, classes, dimensions, out};
    return LOWSHOT_DISPATCH(class_means(problem, backward, threads));
  });
}

}  // namespace

void bind_prototypes(pybind11::module_& module) {
  module.def("prototypes_workspace", workspace_bytes);
  module.def("prototypes_run", run, WithoutGil());
  module.def("class_means", means, WithoutGil());
}

}  // namespace lowshot
