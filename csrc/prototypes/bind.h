// How the prototype ops' arguments arrive from Python, for both devices.
#pragma once

#include <optional>

#include "common/bind.h"
#include "prototypes/problem.h"

namespace lowshot::prototypes {

using ShapeTuple = std::tuple<Index, Index, Index, Index>;
using TargetsTuple = std::tuple<Address, Address, Address, Index, double, bool>;
using GradientsTuple = std::tuple<Address, Address, Address>;
// The fields of lowshot_ext.prototypes.problem.Problem, in order.
using ProblemTuple = std::tuple<int, ShapeTuple, Address, Address, Address, double, std::optional<TargetsTuple>, Index, Address, Address,
                                Address, Address, Address, std::optional<GradientsTuple>>;
using MeansTuple = std::tuple<Address, Address, bool, Index, Index, Index, Index, Address>;

template <class T>
Problem<T> problem_from(const ProblemTuple& given) {
  const auto& [head, shape, queries, prototypes, scale_at, scale, targets, k, out, distances, nearest, total, upstream, gradients] = given;
  const auto [labels, probabilities, class_weights, ignored_label, smoothing, mean] = targets.value_or(TargetsTuple{});
  const auto [by_query, by_prototype, by_scale] = gradients.value_or(GradientsTuple{});
  const Targets<T> typed_targets{labels, probabilities, class_weights, ignored_label, T(smoothing), mean};
  return {from_tuple<Shape>(shape), Head(head), queries, prototypes, T(scale), scale_at, typed_targets, k, out, distances, nearest, total,
          upstream, by_query, by_prototype, by_scale};
}

}  // namespace lowshot::prototypes
