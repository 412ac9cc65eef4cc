#include "prototypes/bind.h"

#include <numeric>

namespace lowshot {
namespace {

using namespace prototypes;

constexpr Index kDone = 0, kStrayLabel = -1;

// Returns kDone or kStrayLabel. If it needs a workspace and was given none, it only returns the size in bytes.
template <class T>
Index run_typed(Problem<T> problem, char* workspace) {
  const Index rows = problem.shape.rows(), classes = problem.shape.classes;
  if (!workspace && rows > 0) {
    const Index bytes = LOWSHOT_DISPATCH(prototypes_workspace<T>(problem.shape, problem.k, problem.query_gradient));
    if (bytes > 0) return bytes;
  }
  const Targets<T>& targets = problem.targets;
  double count = targets.labels ? 0 : rows;
  for (Index row = 0; row < rows && targets.labels; ++row) {
    if (targets.is_stray(row, classes)) return kStrayLabel;
    count += targets.count(targets.labels[row], classes);
  }
  const double denominator = targets.mean ? count : 1;
  problem.weight = T(gradient_share(denominator));
  if (problem.scale_at) problem.scale = *problem.scale_at;

  std::vector<T> losses(problem.total ? rows : 0), scale_terms(problem.scale_gradient ? rows : 0);
  if (problem.total) problem.out = losses.data();
  if (problem.scale_gradient) problem.scale_terms = scale_terms.data();
  if (rows > 0) LOWSHOT_DISPATCH(prototypes_run(problem, workspace));
  if (problem.total) *problem.total = T(std::accumulate(losses.begin(), losses.end(), 0.0) / denominator);
  if (problem.scale_gradient) *problem.scale_gradient = T(std::accumulate(scale_terms.begin(), scale_terms.end(), 0.0));
  return kDone;
}

Index run(Fields in) {
  return with_real(in.flag(), [&](auto real) {
    auto problem = read_problem<decltype(real)>(in.items());
    char* workspace = in.address();
    problem.shape.threads = int(in.integer());
    const GilReleased released;
    return run_typed(problem, workspace);
  });
}

Index means(Fields in) {
  return with_real(in.flag(), [&](auto real) {
    const auto problem = read_means<decltype(real)>(in.items());
    const bool backward = in.flag();
    const int threads = int(in.integer());
    const GilReleased released;
    return LOWSHOT_DISPATCH(class_means(problem, backward, threads)) ? kDone : kStrayLabel;
  });
}

}  // namespace

void bind_prototypes(pybind11::module_& module) {
  def_with_fields<run>(module, "prototypes_run", {"is_double", "problem", "workspace", "threads"});
  def_with_fields<means>(module, "class_means", {"is_double", "problem", "backward", "threads"});
}

}  // namespace lowshot
