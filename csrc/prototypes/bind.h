// How the prototype ops' arguments arrive from Python, for both devices.
// lowshot_ext/ops/prototypes/native_backend/problem.py makes them.
#pragma once

#include "common/fields.h"
#include "prototypes/problem.h"

namespace lowshot::prototypes {

inline Shape read_shape(Fields in) { return {in.integer(), in.integer(), in.integer(), in.integer()}; }

template <class T>
Targets<T> read_targets(Fields in) {
  if (in.empty()) return {};
  return {in.address(), in.address(), in.address(), in.integer(), T(in.real()), in.flag()};
}

template <class T>
Problem<T> read_problem(Fields in) {
  Problem<T> problem{};
  problem.head = Head(in.integer());
  problem.shape = read_shape(in.items());
  problem.queries = in.address();
  problem.prototypes = in.address();
  problem.scale_at = in.address();
  problem.scale = T(in.real());
  problem.targets = read_targets<T>(in.items());
  problem.k = in.integer();
  problem.out = in.address();
  problem.distances = in.address();
  problem.nearest = in.address();
  problem.total = in.address();
  problem.upstream = in.address();
  if (Fields gradients = in.items(); !gradients.empty()) {
    problem.query_gradient = gradients.address();
    problem.prototype_gradient = gradients.address();
    problem.scale_gradient = gradients.address();
  }
  return problem;
}

template <class T>
Means<T> read_means(Fields in) {
  return {in.address(), in.address(), in.flag(), in.integer(), in.integer(), in.integer(), in.integer(), in.address()};
}

}  // namespace lowshot::prototypes
