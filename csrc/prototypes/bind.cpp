#include "common/bind.h"

#include <numeric>

#include "prototypes/problem.h"

namespace lowshot {
namespace {

using namespace prototypes;
using ShapeTuple = std::tuple<Index, Index, Index, Index, int>;

Index workspace_bytes(bool is_double, ShapeTuple shape, Index k, bool gradients) {
  return with_real(is_double, [&](auto real) { return LOWSHOT_DISPATCH(prototypes_workspace<decltype(real)>(from_tuple<Shape>(shape), k, gradients)); });
}

// `total` gets the sum of the losses times `weight`, added up in float64.
void run(bool is_double, ShapeTuple sizes, Address queries, Address prototypes, Address workspace, int head, double scale,
         Address labels, Address soft_targets, Index k, Address out, Address distances, Address nearest, Address total, Address upstream,
         bool upstream_is_scalar, double weight, Address query_gradient, Address prototype_gradient, Address scale_gradient) {
  with_real(is_double, [&](auto real) {
    using T = decltype(real);
    const Problem<T> problem{from_tuple<Shape>(sizes), Head(head), queries, prototypes, T(scale), labels, soft_targets, k, out, distances,
                             nearest, upstream, upstream_is_scalar, T(weight), query_gradient, prototype_gradient, scale_gradient};
    const Index rows = problem.shape.episodes * problem.shape.queries;
    if (rows > 0) LOWSHOT_DISPATCH(prototypes_run(problem, workspace));
    if (T* sum = total) *sum = T(weight * std::accumulate(problem.out, problem.out + rows, 0.0));
  });
}

void means(bool is_double, Address in, Address labels, Index episodes, Index rows, Index classes, Index dimensions, Address out,
           bool backward, int threads) {
  with_real(is_double, [&](auto real) {
    const Means<decltype(real)> problem{in, labels, episodes, rows, classes, dimensions, out};
    LOWSHOT_DISPATCH(class_means(problem, backward, threads));
  });
}

}  // namespace

void bind_prototypes(pybind11::module_& module) {
  module.def("prototypes_workspace", workspace_bytes);
  module.def("prototypes_run", run, WithoutGil());
  module.def("class_means", means, WithoutGil());
}

}  // namespace lowshot
