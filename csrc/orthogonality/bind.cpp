#include "common/bind.h"

#include "orthogonality/problem.h"

namespace lowshot {
namespace {

using namespace orthogonality;
using Layers = std::vector<std::tuple<Index, Index, Index, Sizes, Sizes>>;

Index workspace_bytes(bool is_double, const Layers& layers, int threads) {
  return with_real(is_double, [&](auto real) {
    Index most = 0;
    for (const auto& layer : layers) most = greater(most, LOWSHOT_DISPATCH(penalty_workspace<decltype(real)>(from_tuple<Layer>(layer), threads)));
    return most;
  });
}

// `gradients` is empty, or has one array for each weight.
void penalties(bool is_double, const Layers& layers, const std::vector<Address>& weights, Address values,
               const std::vector<Address>& gradients, Address workspace, int threads) {
  with_real(is_double, [&](auto real) {
    using T = decltype(real);
    T* value = values;
    for (std::size_t i = 0; i < layers.size(); ++i)
      value[i] = T(LOWSHOT_DISPATCH(penalty<T>(from_tuple<Layer>(layers[i]), weights[i], gradients.empty() ? Address{} : gradients[i], workspace, threads)));
  });
}

}  // namespace

void bind_orthogonality(pybind11::module_& module) {
  module.def("penalty_workspace", workspace_bytes);
  module.def("penalties", penalties, WithoutGil());
}

}  // namespace lowshot
